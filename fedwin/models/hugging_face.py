"""Hugging Face's vision models under a linear head. Only code that ships with `transformers` runs."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedwin.configs.data_schema import height_and_width
from fedwin.configs.levels import quiet_transformers
from fedwin.configs.schema import ModelConfig
from fedwin.errors import UserError

_FETCHING = ("timm_wrapper", "timm_backbone")  # these build other networks by name
_ATTENTION = ("sdpa", "eager")  # for any other, transformers may fetch a kernel from the hub


class Classifier(nn.Module):
    """From [N, 3, H, W] to logits. The head starts at zero, so its first errors do not upset the backbone."""

    def __init__(
        self, backbone: Any, outputs: int, image_size: int | Sequence[int], architecture: dict[str, Any]
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.blue_first = bool(architecture.get("blue_first"))
        self.read_pooled = bool(architecture.get("read_pooled"))  # its final norm is part of its pooling
        self.grey = architecture.get("num_channels") == 1
        takes = inspect.signature(backbone.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
        self.shuffles = "noise" in takes  # a masked auto-encoder, which orders its patches by that noise
        with torch.no_grad():
            width = self.eval().features(torch.zeros(1, 3, *height_and_width(image_size))).shape[1]
        self.head = nn.Linear(width, outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.train()

    def features(self, images: Tensor) -> Tensor:
        """The class token joined with the mean patch token; without a class token, the mean over places.

        With `read_pooled`, it is the network's own pooled vector.
        """
        if self.blue_first:
            images = images.flip(1)
        if self.grey:
            images = images.mean(1, keepdim=True)
        side, options = getattr(self.backbone.config, "patch_size", None), dict[str, Any](self.options)
        patches = math.prod(n // side for n in images.shape[2:]) if isinstance(side, int) else None
        if self.shuffles and patches:
            options["noise"] = torch.arange(patches, device=images.device).expand(images.shape[0], -1)
        output = self.backbone(pixel_values=images, **options)
        if self.read_pooled:
            return output.pooler_output.flatten(1)
        last = output.last_hidden_state
        if last.dim() == 4:
            pooled = getattr(output, "pooler_output", None)
            return last.mean((2, 3)) if pooled is None else pooled.flatten(1)
        if patches and last.shape[1] > patches:
            return torch.cat([last[:, 0], last[:, -patches:].mean(1)], 1)
        return last.mean(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


def build_classifier(
    settings: ModelConfig, outputs: int, image_size: int | Sequence[int] | None
) -> Classifier:
    backbone = build_backbone(settings)
    size = image_size or getattr(backbone.config, "image_size", 224)
    try:
        return Classifier(backbone, outputs, size, (settings.architecture or {}) | settings.args)
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{settings.name} cannot read RGB images of {size} pixels: {cause:.200}") from error


def build_backbone(settings: ModelConfig) -> Any:
    """With random weights. The settings may come from afar, so only the architecture's own keys count."""
    import transformers

    given = dict(settings.architecture or {})
    kind = str(given.pop("model_type", None))
    if kind not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{settings.name} is of the type {kind!r}, which transformers {transformers.__version__} does "
            "not have. fedwin never runs code from a hub: upgrade transformers, or install a plug-in."
        )
    schema = transformers.CONFIG_MAPPING[kind]
    network = transformers.MODEL_MAPPING.get(schema, None)
    if kind in _FETCHING or schema.sub_configs or getattr(network, "main_input_name", "") != "pixel_values":
        raise UserError(f"{settings.name} is of the type {kind!r}, which is not a plain image backbone.")
    own = schema().to_dict().keys() - transformers.PretrainedConfig().to_dict().keys()
    own.add("attn_implementation")
    if (given | settings.args).get("attn_implementation", "sdpa") not in _ATTENTION:
        raise UserError(f"model.args.attn_implementation must be {' or '.join(_ATTENTION)}.")
    if unknown := sorted(settings.args.keys() - own):
        raise UserError(f"model.args: {settings.name} has no {', '.join(unknown):.200}.")
    values = {key: value for key, value in (given | settings.args).items() if key in own}
    if "mask_ratio" in own:
        values["mask_ratio"] = 0.0
    try:
        with quiet_transformers():
            return network(schema(**values), **_pooler(network, bool(given.get("read_pooled"))))
    except Exception as error:  # each architecture checks its values in its own way
        raise UserError(f"Cannot build {settings.name}: {' '.join(str(error).split()):.300}") from error


def renamed(network: Classifier, weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """A checkpoint under today's names, without what it lacks; and its tensors that found no place."""
    kind = type(network.backbone)
    with quiet_transformers():
        loaded, report = kind.from_pretrained(
            None,
            config=network.backbone.config,
            state_dict=weights,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **_pooler(kind, network.read_pooled),
        )
    # A BEiT that was never fine-tuned has no pooling norm yet, and gets a plain one.
    missing = [name for name in report["missing_keys"] if not name.startswith("pooler.layernorm.")]
    unfit = {*missing, *(name for name, *_ in report["mismatched_keys"])}
    spare = [name.removeprefix(f"{kind.base_model_prefix}.") for name in report["unexpected_keys"]]
    return {name: tensor for name, tensor in loaded.state_dict().items() if name not in unfit}, spare


def _pooler(kind: type, wanted: bool) -> dict[str, bool]:
    """Most transformers' pooler is a layer for fine-tuning, which their checkpoints lack."""
    return {"add_pooling_layer": wanted} if "add_pooling_layer" in inspect.signature(kind).parameters else {}
