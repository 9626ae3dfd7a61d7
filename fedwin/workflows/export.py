"""Exporting a bundle as an ONNX graph, and checking that graph against the bundle."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedwin.configs.command_schema import ExportConfig
from fedwin.errors import UserError, require_extra
from fedwin.files import write_atomically
from fedwin.models.tuning import merged_adapters
from fedwin.nn import use_reference
from fedwin.store.bundle.model import logits_and_distance
from fedwin.store.bundle.predictor import Bundle
from fedwin.tasks import Segmentation
from fedwin.workflows.receiving import open_bundle, output_path

OPSET = 18
TOLERANCE = 1e-4
INPUT = "images"

logger = logging.getLogger(__name__)


class _Whole(nn.Module):
    """From RGB in 0 to 1, [N, 3, S, S], or from patches, to probabilities and any distance."""

    # These names are not operators', whose results share a namespace with them in the graph.
    pixel_mean: Tensor
    pixel_deviation: Tensor
    offsets: Tensor

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        decision, model = bundle.decision, bundle.view()
        has_adapters = any(type(layer).__module__.startswith("peft.") for layer in model.modules())
        self.model = merged_adapters(model) if has_adapters else model
        self.temperature = decision.temperature
        self.activated = bundle.task.activated
        for layer in self.model.modules():  # the exporter makes up a bias of the wrong shape for these
            if isinstance(layer, nn.Conv3d) and layer.bias is None:
                layer.bias = nn.Parameter(layer.weight.new_zeros(layer.out_channels))
        mean, deviation = _levels(bundle)
        self.register_buffer("pixel_mean", mean)
        self.register_buffer("pixel_deviation", deviation)
        offsets = torch.tensor([decision.offsets.get(name, 0.0) for name in bundle.classes])
        by_pixel = isinstance(bundle.task, Segmentation)
        self.register_buffer("offsets", offsets.view(-1, *mean.shape[1:]) if by_pixel else offsets)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits, distance = logits_and_distance(self.model, (images - self.pixel_mean) / self.pixel_deviation)
        logits = logits / self.temperature + self.offsets
        probabilities = self.activated(logits)
        return (probabilities,) if distance is None else (probabilities, distance)


def _input_shape(bundle: Bundle) -> tuple[int, ...]:
    return (3, *bundle.preprocessing.shape) if bundle.probed else bundle.plan.data.input_shape


def _levels(bundle: Bundle) -> list[Tensor]:
    """Return the mean and the deviation that normalise the graph's input."""
    sides = [1] * (len(_input_shape(bundle)) - 1)
    return [torch.tensor(level).view(-1, *sides) for level in bundle.inputs.levels]


def to_onnx(bundle: Bundle) -> bytes:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    has_distance = bundle.probed.probes.whitening is not None if bundle.probed else bundle.has_bank
    try:
        with _quiet(), use_reference(), torch.no_grad():
            program = torch.onnx.export(
                _Whole(bundle).eval(),
                (torch.zeros(3, *_input_shape(bundle)),),
                input_names=[INPUT],
                output_names=[bundle.task.output, *(["distance"] if has_distance else [])],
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
    stored = bundle.description.model_dump(mode="json", include={"classes", "positive_class", "decision"})
    stored |= {"task": bundle.plan.task, "model_hash": bundle.model_hash}
    stored["preprocessing"] = bundle.inputs.recorded(bundle.preprocessing)
    if isinstance(bundle.task, Segmentation):
        stored["structures"] = bundle.task.structures
    program.model.metadata_props.update({key: json.dumps(value) for key, value in stored.items()})
    program.model.doc_string = "Research software, not a medical device."
    return program.model_proto.SerializeToString()


def open_session(content: bytes) -> Any:
    """Open an ONNX Runtime session on the CPU, with its telemetry off."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3  # errors: its warnings are about constants that it did not fold
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


@torch.no_grad()
def largest_difference(content: bytes, bundle: Bundle) -> float:
    """Compare the graph's outputs with the bundle's on made-up inputs, one alone and three together."""
    session, generator = open_session(content), torch.Generator().manual_seed(0)
    (channels, *shape), (mean, deviation) = _input_shape(bundle), _levels(bundle)
    mode = "bilinear" if len(shape) == 2 else "trilinear"
    differences = []
    for grains in ([8], [2, 16, max(shape)]):
        coarse = (torch.rand(1, channels, *[grain] * len(shape), generator=generator) for grain in grains)
        inputs = torch.cat([functional.interpolate(one, shape, mode=mode) for one in coarse])
        logits, distances = logits_and_distance(bundle.view(), (inputs - mean) / deviation)
        task = bundle.task
        expected = task.coded(task.probabilities(logits.numpy(), bundle.decision)), np.asarray(distances)
        found = session.run(None, {INPUT: inputs.numpy()})
        found[0] = task.coded(found[0])
        differences += [np.abs(a - b).max() for a, b in zip(found, expected, strict=False)]
    return float(np.max(differences))


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's remarks on its own internals, about which a user can do nothing."""
    loggers = {log: log.level for log in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    with warnings.catch_warnings(action="ignore"):
        for log in loggers:
            log.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for log, level in loggers.items():
                log.setLevel(level)


def export_bundle(config: ExportConfig) -> float:
    """Write the file, and return how far ONNX Runtime's outputs are from PyTorch's."""
    require_extra("onnx", "Export", "onnx", "onnxscript", "onnxruntime")
    bundle = open_bundle(config)
    out = output_path(config.out, bundle)
    if out.exists():
        raise UserError(f"out={config.out} exists, and nothing is overwritten. Name a new file.")
    if bundle.plan.data.bags:
        raise UserError("An ONNX graph would need a whole bag in memory at once. Use fedwin.predict.")
    if bundle.adapts:
        raise UserError(
            f"method={bundle.plan.method.name} adapts to each hospital's images, which a fixed ONNX graph "
            "cannot do. Use fedwin.predict."
        )
    logger.info("Converting to ONNX")
    if config.patch:
        if not (bundle.plan.data.volumes.enabled and bundle.plan.data.masks):
            raise UserError("patch= is for a model that segments volumes.")
        bundle.plan.data.volumes.patch = config.patch
    content = to_onnx(bundle)
    difference = largest_difference(content, bundle)
    if not difference <= TOLERANCE:
        raise UserError(
            f"ONNX Runtime and PyTorch differ by {difference:.1e} on this model, more than {TOLERANCE:.0e}, "
            "so nothing was written. Use fedwin.predict."
        )
    write_atomically(out, content)
    return difference
