"""Starting weights from timm's hub or a local file. Only the server loads them."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fedwin.configs.schema import ModelConfig
from fedwin.errors import UserError


def load_pretrained(network: nn.Module, settings: ModelConfig) -> None:
    """Load `model.pretrained` into every layer but the classifier, which starts afresh."""
    source = settings.weights_source
    if source is None:
        return
    weights = _from_file(Path(source)) if settings.weights_file else _from_hub(source)
    linear = [name for name, module in network.named_modules() if isinstance(module, nn.Linear)] or ["head"]
    wanted = {
        name: tensor
        for name, tensor in network.state_dict().items()
        if name.rpartition(".")[0] not in linear[-1:] and not name.endswith("num_batches_tracked")
    }
    unfit = [name for name in wanted if name not in weights or weights[name].shape != wanted[name].shape]
    if unfit:
        raise UserError(
            f"model.pretrained={source} does not fit {settings.name}: {len(unfit)} of {len(wanted)} tensors "
            f"are missing or of another shape, the first being {unfit[0]}."
        )
    network.load_state_dict({name: weights[name] for name in wanted}, strict=False)


def _from_file(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        weights = torch.load(path, map_location="cpu", weights_only=True)
        weights = weights.get("state_dict", weights)
        return {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    except FileNotFoundError as error:
        raise UserError(f"model.pretrained: there is no file {path}.") from error
    except (
        OSError,
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        AttributeError,
        EOFError,
    ) as error:
        raise UserError(f"model.pretrained: {path} is not a safetensors file or a state dict.") from error


def _from_hub(name: str) -> dict[str, Tensor]:
    import timm

    try:
        return timm.create_model(name, pretrained=True).state_dict()
    except Exception as error:  # timm and the hub's client raise many kinds
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"model.pretrained: timm could not fetch weights for {name} ({cause}). "
            "Give a name such as resnet18.a1_in1k, or without internet a .safetensors or .pth file."
        ) from error
