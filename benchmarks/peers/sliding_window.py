"""Segment a CT with MONAI, on fedwin's network with instance norm: `sliding_window FILE OUT`.

The spacing, patch and overlap are fedwin's defaults. The weights are random, which does not change the time.
"""

import sys

import nibabel
import torch
from monai import transforms
from monai.inferers import sliding_window_inference
from torch import nn

import fedwin
from fedwin.configs.data_schema import VolumesConfig
from fedwin.data.volumes.volume import AT_ONCE, OVERLAP

keys, chosen = VolumesConfig(), {"enabled": True, "channels": ["ct"]}
network = fedwin.network("task=segmentation", "method=fedavg", data={"volumes": chosen}).eval()
for name, layer in list(network.named_modules()):
    if isinstance(layer, nn.BatchNorm3d):
        network.set_submodule(name, nn.InstanceNorm3d(layer.num_features, affine=True))

reading = transforms.Compose(
    [
        transforms.LoadImage(ensure_channel_first=True),
        transforms.Orientation("RAS"),
        transforms.Spacing(keys.spacing),
        transforms.ScaleIntensityRange(-1000, 1000, 0, 1, clip=True),
    ]
)
image = reading(sys.argv[1])
with torch.inference_mode():
    turned = image.as_tensor().permute(0, 3, 2, 1)[None]  # the network reads [z, y, x]
    logits = sliding_window_inference(turned, keys.patch[::-1], AT_ONCE, network, OVERLAP, "gaussian")
original = nibabel.load(sys.argv[1])
chances = nn.functional.interpolate(logits.softmax(1), original.shape[::-1], mode="trilinear")
mask = chances[0].max(0).indices.permute(2, 1, 0).to(torch.uint8)
nibabel.Nifti1Image(mask.numpy(), original.affine).to_filename(sys.argv[2])
