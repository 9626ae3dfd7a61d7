"""timm's networks, as classifiers or as the encoder under a decoder of segmentation-models-pytorch."""

import inspect
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from fedwin.configs.data_schema import height_and_width
from fedwin.configs.schema import ModelConfig, is_plain
from fedwin.errors import UserError, require_extra

# Settings may come from afar. These arguments would read files, download, or change what the network is for.
_REFUSED = ("pretrained", "checkpoint", "cache_dir", "features_only", "num_classes", "in_chans", "encoder_w")


def build_timm(settings: ModelConfig, outputs: int, image_size: int | Sequence[int] | None) -> nn.Module:
    import timm

    args = _arguments(settings, image_size)
    with _refusals(settings, image_size):
        return timm.create_model(settings.name, pretrained=False, num_classes=outputs, **args)


def build_segmenter(settings: ModelConfig, outputs: int, image_size: int | Sequence[int] | None) -> nn.Module:
    require_extra("segmentation", "model.decoder", "segmentation_models_pytorch")
    import segmentation_models_pytorch as smp

    args = _arguments(settings, image_size)
    with _refusals(settings, image_size):
        network = smp.create_model(str(settings.decoder), f"tu-{settings.name}", None, 3, outputs, **args)
    stride = network.encoder.output_stride
    if (
        image_size
        and network.requires_divisible_input_shape
        and math.gcd(*height_and_width(image_size)) % stride
    ):
        raise UserError(f"model.decoder={settings.decoder} needs a data.image_size that {stride} divides.")
    return network


def converted(network: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under timm's names, with position embeddings resampled to the network's image size."""
    convert = getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None)
    try:
        return convert(dict(weights), network) if convert else weights
    except (KeyError, RuntimeError, ValueError, AssertionError, AttributeError, IndexError):
        return weights  # they are another network's, and the caller names what does not fit


def _arguments(settings: ModelConfig, image_size: int | Sequence[int] | None) -> dict[str, Any]:
    import timm

    for key, value in settings.args.items():
        if key.startswith(_REFUSED) or not is_plain(value, key):
            raise UserError(
                f"model.args.{key:.60} is not passed to timm: only the architecture's own numbers, switches "
                "and single words are."
            )
    record = timm.models.get_pretrained_cfg(settings.name.partition(".")[0])
    if image_size and record and record.fixed_input_size and _takes_size(settings.name):
        return {"img_size": image_size} | settings.args
    return settings.args


def _takes_size(name: str) -> bool:
    import timm

    module = inspect.getmodule(timm.models.model_entrypoint(name.partition(".")[0]))
    classes = (
        kind for kind in vars(module).values() if isinstance(kind, type) and issubclass(kind, nn.Module)
    )
    return any("img_size" in inspect.signature(kind.__init__).parameters for kind in classes)


@contextmanager
def _refusals(settings: ModelConfig, image_size: int | Sequence[int] | None) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, AssertionError, KeyError, RuntimeError, ZeroDivisionError) as error:
        if isinstance(error, RuntimeError) and "meta" in str(error).lower():
            raise  # it reads values as it is built, and its parameters were being counted
        keys = f" with data.image_size={image_size}" if image_size else ""
        keys += f" and model.args={settings.args}" if settings.args else ""
        raise UserError(f"Cannot build {settings.name}{keys:.300}: {error!s:.200}") from error
