"""Whether a change to the code leaves the weights of short runs as they were.

  python -m benchmarks.same_weights PINNED    before the change, it trains into this new folder
  python -m benchmarks.same_weights PINNED    after it, it trains again and compares

There is a run on synthetic images for each method, task, privacy mode and way of averaging. Use one
machine for both. Names after PINNED choose some of the runs.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from fedwin.configs.compose import compose, group_options
from fedwin.configs.schema import PROBING_METHODS, RunConfig
from fedwin.workflows.run import run_simulation

SHORT = (
    "num_clients=3 rounds=2 workers=1 device=cpu data.image_size=32 data.val_fraction=0.4 "
    "data.synthetic.unseen=1 data.synthetic.min_images=30 data.synthetic.max_images=36"
)
NARROW = "model.args.widths=[8,8,12,12]"
RUNS = {
    name: f"{NARROW} method={name}"
    for name in group_options("method")
    if name not in (*PROBING_METHODS, "local")
}
RUNS |= {
    "secure": f"{NARROW} privacy.secure_aggregation=true",
    "pooled": f"{NARROW} pooled=true",
    "per_site": f"{NARROW} bank=per_site",
    "median": f"{NARROW} aggregation.rule=median",
    "plug_in": f"{NARROW} method=fedavg method._target_=examples.own_method.QuietLogits",
    "masks": "task=segmentation model.args.widths=[8,8,8]",
    "transformer": "model.name=test_vit",
    "transformer_win": "model.name=test_vit method=win",
    "probes": f"{NARROW} method=fedwin_plus probe.model=test_vit probe.image_size=32",
    "private": f"{NARROW} method=group_norm privacy.epsilon=4",
    "private_secure": f"{NARROW} method=group_norm privacy.epsilon=4 privacy.secure_aggregation=true",
    "private_probes": "method=probe probe.model=test_vit probe.image_size=32 privacy.epsilon=100",
    "volumes": "task=segmentation model.args.widths=[8,8,8] data.volumes.spacing=[1,1,1] held_out=[d]",
}


def repeatable_noise():
    """A stand-in for `os.urandom`, from which differential privacy draws. Each size has its own stream."""
    calls, real = Counter(), os.urandom

    def draw(size: int) -> bytes:
        if not sys._getframe(1).f_globals["__name__"].startswith("fedwin."):
            return real(size)  # a library may seed itself as it is imported
        calls[size] += 1
        return np.random.default_rng([size, calls[size]]).bytes(size)

    return draw


def write_volumes(root: Path) -> None:
    """Four sites of noisy volumes, each with a bright box as its mask."""
    rng = np.random.default_rng(0)
    for number, site in enumerate("aaaabbbbccccdd"):
        mask = np.zeros((16, 16, 8), np.uint8)
        mask[number % 5 : number % 5 + 8, 4:12, 2:6] = 1
        voxels = (rng.normal(200, 20, mask.shape) + 500.0 * mask).astype(np.int16)
        for folder, values in (("images", voxels), ("masks", mask)):
            (root / site / folder).mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(values, np.eye(4)).to_filename(root / site / folder / f"{number}.nii.gz")


def trained(keys: str, scratch: Path) -> dict[str, torch.Tensor]:
    arguments = [*SHORT.split(), *keys.split(), f"out={scratch / 'run'}"]
    if "probe.model" in keys:
        import timm

        torch.manual_seed(0)
        save_file(timm.create_model("test_vit").state_dict(), scratch / "frozen.safetensors")
        arguments.append(f"probe.pretrained={scratch / 'frozen.safetensors'}")
    if "data.volumes" in keys:
        write_volumes(scratch / "data")
        arguments = [each for each in arguments if not each.startswith(("data.synthetic", "data.image_size"))]
        arguments.append(f"data.path={scratch / 'data'}")
    with mock.patch("os.urandom", repeatable_noise()), mock.patch("secrets.randbits", return_value=1):
        folder = run_simulation(compose(RunConfig, arguments), plots=False)
    return load_file(folder.bundle / "weights.safetensors")


def difference(now: dict[str, torch.Tensor], before: dict[str, torch.Tensor]) -> str:
    """What has changed, or "" if nothing has."""
    if {name: each.shape for name, each in now.items()} != {
        name: each.shape for name, each in before.items()
    }:
        return "it has other tensors"
    largest = max((now[name].double() - before[name].double()).abs().max().item() for name in now)
    return f"its weights differ by up to {largest:.2g}" if largest else ""


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pinned", type=Path)
    parser.add_argument("runs", nargs="*", default=list(RUNS))
    arguments = parser.parse_args()
    pinned, changed = arguments.pinned, False
    pinned.mkdir(parents=True, exist_ok=True)
    for name in arguments.runs:
        with tempfile.TemporaryDirectory() as scratch:
            weights, file = trained(RUNS[name], Path(scratch)), pinned / f"{name}.safetensors"
        if file.exists():
            found = difference(weights, load_file(file))
            changed |= bool(found)
            print(f"{name}: {found or 'the same'}")
        else:
            save_file(weights, file)
            print(f"{name}: pinned")
    return int(changed)


if __name__ == "__main__":
    sys.exit(main())
