"""A bundle as an ONNX graph, and checking that graph against the bundle."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fedwin.data.tensors import MEAN, STD, VOLUME_MEAN, VOLUME_STD, to_tensor
from fedwin.data.volumes.grid import STANDARD
from fedwin.data.volumes.reader import MR_PERCENTILES
from fedwin.data.volumes.steps import VolumeSteps
from fedwin.errors import UserError
from fedwin.models.tuning import merged_adapters
from fedwin.nn import use_reference
from fedwin.probes.model import WithProbes
from fedwin.store.bundle.familiarity import logits_and_distance, outputs_of
from fedwin.store.bundle.predictor import Bundle
from fedwin.tasks import Multilabel, Segmentation

OPSET = 18
TOLERANCE = 1e-4
INPUT = "images"


class _Whole(nn.Module):
    """From RGB in 0 to 1, [N, 3, S, S], or from patches, to probabilities and any distance."""

    # These names are not operators', whose results share a namespace with them in the graph.
    pixel_mean: Tensor
    pixel_deviation: Tensor
    offsets: Tensor

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        decision = bundle.decision
        self.model = bundle.method.unseen_view(bundle.model, list)
        if bundle.plan.model.tune == "lora" and bundle.plan.has_network:
            self.model = merged_adapters(self.model)
        if bundle.probed:
            self.model = WithProbes(bundle.plan, self.model, bundle.probed)
        self.temperature = decision.temperature
        self.exclusive = not isinstance(bundle.task, Multilabel)
        volumes = bundle.plan.data.volumes.enabled
        sides = [1] * (2 + volumes)
        for layer in self.model.modules():  # the exporter makes up a bias of the wrong shape for these
            if isinstance(layer, nn.Conv3d) and layer.bias is None:
                layer.bias = nn.Parameter(layer.weight.new_zeros(layer.out_channels))
        self.register_buffer("pixel_mean", torch.tensor(VOLUME_MEAN if volumes else MEAN).view(-1, *sides))
        self.register_buffer("pixel_deviation", torch.tensor(VOLUME_STD if volumes else STD).view(-1, *sides))
        self.register_buffer("offsets", torch.tensor([decision.offsets.get(c, 0.0) for c in bundle.classes]))
        if isinstance(bundle.task, Segmentation):
            self.offsets = self.offsets.view(-1, *sides)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits, distance = logits_and_distance(self.model, (images - self.pixel_mean) / self.pixel_deviation)
        logits = logits / self.temperature + self.offsets
        probabilities = logits.softmax(1) if self.exclusive else logits.sigmoid()
        return (probabilities,) if distance is None else (probabilities, distance)


def to_onnx(bundle: Bundle) -> bytes:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    shape, has_distance = bundle.plan.data.input_shape, bundle.has_bank
    if bundle.probed:
        shape, has_distance = (3, *bundle.preprocessing.shape), bundle.probed.probes.whitening is not None
    try:
        with _quiet(), use_reference(), torch.no_grad():
            program = torch.onnx.export(
                _Whole(bundle).eval(),
                (torch.zeros(3, *shape),),
                input_names=[INPUT],
                output_names=["probabilities", "distance"][: 1 + has_distance],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=OPSET,
                dynamo=True,
                optimize=False,  # a runtime optimises the graph as it loads it
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"PyTorch cannot export this model ({cause:.200}). Use fedwin.predict.") from error
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # the nodes' stack traces name this machine's folders
    stored = bundle.description.model_dump(mode="json")
    program.model.metadata_props.update(
        {key: json.dumps(stored[key]) for key in ("classes", "positive_class", "preprocessing", "decision")},
        task=json.dumps(bundle.plan.task),
        model_hash=json.dumps(bundle.model_hash),
    )
    if isinstance(bundle.task, Segmentation):
        program.model.metadata_props["structures"] = json.dumps(bundle.task.structures)
    if bundle.plan.data.volumes.enabled:
        steps = asdict(VolumeSteps.of(bundle.plan.data)) | {
            "axes": STANDARD,
            "mr_percentiles": MR_PERCENTILES,
        }
        program.model.metadata_props["preprocessing"] = json.dumps(steps)
    program.model.doc_string = "Research software, not a medical device."
    return program.model_proto.SerializeToString()


def open_session(content: bytes) -> Any:
    """An ONNX Runtime session on the CPU, with its telemetry off."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3  # errors: its warnings are about constants that it did not fold
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def run_session(session: Any, images: np.ndarray) -> list[np.ndarray]:
    """The graph's outputs for decoded images, uint8 [N, H, W, 3]."""
    return session.run(None, {INPUT: images.transpose(0, 3, 1, 2).astype(np.float32) / 255})


def largest_difference(content: bytes, bundle: Bundle) -> float:
    """Between the graph's outputs and the bundle's, on made-up images, one alone and five together."""
    session, rng, shape = open_session(content), np.random.default_rng(0), bundle.preprocessing.shape
    if bundle.plan.data.volumes.enabled:
        return _difference_on_patches(session, bundle, rng)
    differences = []
    for grains in ([8], [2, 4, 8, 16, max(shape)]):
        coarse = (rng.integers(0, 256, (grain, grain, 3), np.uint8) for grain in grains)
        images = np.stack([np.asarray(Image.fromarray(pixels).resize(shape[::-1])) for pixels in coarse])
        ours = bundle.outputs(images)
        expected = [bundle.task.probabilities(ours.logits, bundle.decision), ours.distances]
        differences += [
            np.abs(a - b).max() for a, b in zip(run_session(session, images), expected, strict=False)
        ]
    return float(np.max(differences))


def _difference_on_patches(session: Any, bundle: Bundle, rng: np.random.Generator) -> float:
    patches = rng.random((2, *bundle.plan.data.input_shape), np.float32)
    model = bundle.method.unseen_view(bundle.model, list)
    logits, distances = outputs_of(model, [to_tensor(patches, bundle.device)])
    expected = bundle.task.probabilities(logits, bundle.decision), distances
    pairs = zip(session.run(None, {INPUT: patches}), expected, strict=False)
    return float(np.max([np.abs(a - b).max() for a, b in pairs]))


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own internals, about which a user can do nothing."""
    loggers = {log: log.level for log in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    with warnings.catch_warnings(action="ignore"):
        for log in loggers:
            log.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for log, level in loggers.items():
                log.setLevel(level)
