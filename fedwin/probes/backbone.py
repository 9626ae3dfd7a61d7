"""The frozen network and its published weights, read out as statistics of layers under windows."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedwin.configs.hub import Published, Unfetched, probe_wording
from fedwin.configs.schema import ProbeConfig
from fedwin.errors import UserError
from fedwin.models import build_network
from fedwin.models.parts import head_paths
from fedwin.models.pretrained import load_weights
from fedwin.nn.structure import Block, find_blocks

DEPTHS = (3 / 6, 4 / 6, 5 / 6, 1)  # the blocks that are read, as shares of all: 6, 8, 10 and 12 of 12
CENTRE = 0.35  # the deviation of the Gaussian window, on a map that runs from -1 to 1
STATISTICS = ("whole mean", "centre mean", "centre deviation")
LAST = "last layer"
WIDEST = 4096  # a probe's second moment grows with the square of its width

_widths: dict[str, dict[str, int]] = {}  # of the backbones built so far, by their `identity`

_checked: set[tuple[str, str | None]] = set()  # a study asks for each of its runs


class Backbone(nn.Module):
    """From images [N, 3, S, S] to the vectors of `widths`, end to end. The last is what a head would read.

    Without `weights`, which are under their published names, it is random, and good only for its shapes.
    """

    def __init__(self, settings: ProbeConfig, weights: dict[str, Tensor] | None = None) -> None:
        super().__init__()
        self.size = int(settings.image_size or 0)
        try:
            with torch.random.fork_rng(devices=[]):
                self.network = build_network(settings.backbone, 2, self.size).eval()
                if weights is not None:
                    load_weights(self.network, weights, settings.backbone)
            self.head = head_paths(self.network)[0]
        except UserError as error:
            raise UserError(probe_wording(error)) from error
        self.requires_grad_(False)
        blocks = find_blocks(self.network, self.size)
        numbers = sorted({math.ceil(depth * len(blocks)) for depth in DEPTHS} - {0})
        self.blocks = [blocks[number - 1] for number in numbers]
        self.norms = [_final_norm(self.network, blocks, block) for block in self.blocks]
        self.widths = {
            f"block {number}, {statistic}": block.layout.channels
            for number, block in zip(numbers, self.blocks, strict=True)
            for statistic in STATISTICS
        }
        self.widths[LAST] = self.maps(torch.zeros(1, 3, self.size, self.size))[1].shape[1]
        if (widest := max(self.widths.values())) > WIDEST:
            raise UserError(f"probe.model={settings.model} has {widest:,} channels, over {WIDEST:,}.")
        _widths[identity(settings)] = self.widths
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        with _OneDnnLinear():
            return self.pooled(*self.maps(images))

    def in_half(self, images: Tensor) -> Tensor:
        """As `forward`, with the products in float16. An image that overflows it gets float32's features."""
        with torch.autocast(images.device.type, torch.float16):
            maps, last = self.maps(images)
        found = self.pooled([each.float() for each in maps], last.float())
        sound = found.isfinite().all(1, keepdim=True)
        return found if sound.all() else torch.where(sound, found, self(images))

    def maps(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each block's normalised map, [N, H, W, C], and the vector that a head would read."""
        outputs: list[Any] = []
        read: list[Tensor] = []
        with ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.module.register_forward_hook(lambda *call: outputs.append(call[2])))
            head = self.network.get_submodule(self.head)
            hooks.enter_context(head.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])))
            self.network(images)
        found = zip(self.norms, self.blocks, outputs, strict=True)
        maps = [norm(_as_map(block, output)) for norm, block, output in found]
        return maps, read[0].flatten(2).mean(2) if read[0].ndim == 4 else read[0]

    def pooled(self, maps: Sequence[Tensor], last: Tensor) -> Tensor:
        return torch.cat([*(vector for each in maps for vector in window_statistics(each)), last], 1)


def window_statistics(features: Tensor) -> list[Tensor]:
    """The `STATISTICS` of a map [N, H, W, C], each [N, C]."""
    rows, columns = (
        (torch.arange(side, device=features.device) * 2 + 1) / side - 1 for side in features.shape[1:3]
    )
    window = (-(rows[:, None].square() + columns.square()) / (2 * CENTRE**2)).flatten().softmax(0)[:, None]
    patches = features.flatten(1, 2)
    centre = (window * patches).sum(1)
    variance = (window * (patches - centre[:, None]).square()).sum(1)
    return [patches.mean(1), centre, (variance + 1e-8).sqrt()]


def widths_of(settings: ProbeConfig) -> dict[str, int]:
    """`Backbone.widths`, which needs no weights."""
    return _widths.get(identity(settings)) or Backbone(settings).widths


def identity(settings: ProbeConfig) -> str:
    """The settings that decide an image's features, as JSON."""
    return json.dumps(asdict(replace(settings, pretrained=None, features="all")), sort_keys=True)


def _as_map(block: Block, output: Any) -> Tensor:
    output, layout = output[0] if isinstance(output, tuple) else output, block.layout
    if output.ndim == 3:
        return output[:, layout.special :].unflatten(1, layout.grid)
    return output.movedim(layout.channel_axis, -1)


def _final_norm(network: nn.Module, blocks: list[Block], block: Block) -> Callable[[Tensor], Tensor]:
    """The network's own last layer norm, if it fits this block's output, or else a plain one."""
    inside = {module for each in blocks for module in each.module.modules()}
    norms = [m for m in network.modules() if isinstance(m, nn.LayerNorm) and m not in inside]
    shape = [block.layout.channels]
    fits = norms and list(norms[-1].normalized_shape) == shape
    norm = norms[-1] if fits else nn.LayerNorm(shape, elementwise_affine=False)
    return lambda features: functional.layer_norm(features, shape, norm.weight, norm.bias, eps=1e-6)


class _OneDnnLinear(TorchFunctionMode):
    """Runs a CPU's linear layers on oneDNN, in float32. On AMD's, PyTorch's own choice is half as fast."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs and _suits_onednn(args[0]):
            return func(args[0].contiguous().to_mkldnn(), *args[1:]).to_dense()
        return func(*args, **(kwargs or {}))


def _suits_onednn(inputs: Tensor) -> bool:
    plain = type(inputs) is Tensor and not inputs.requires_grad and not torch.compiler.is_exporting()
    return plain and inputs.is_cpu and inputs.ndim > 2 and torch.backends.mkldnn.is_available()


def fetch_weights(settings: ProbeConfig) -> bytes:
    """As one safetensors file, from the hub's cache, the hub or a folder. It has the settings' digest."""
    try:
        content = Published(str(settings.pretrained)).safetensors()
    except Unfetched as error:
        raise UserError(
            f"{error.cause} There are two ways on: copy that model's folder to this machine and give "
            "probe.model=FOLDER (with resume=, probe.pretrained=FOLDER), or start a new run without probes: "
            "method=fedwin, or under privacy.epsilon method=win."
        ) from error
    except UserError as error:
        raise UserError(probe_wording(error)) from error
    if (found := hashlib.sha256(content).hexdigest()) != settings.weights_sha256:
        raise UserError(
            f"{settings.pretrained} is not the weights that this run is built on: its SHA-256 is {found}, "
            f"and probe.weights_sha256 is {settings.weights_sha256}. Give the right ones as probe.pretrained."
        )
    return content


def check_weights(settings: ProbeConfig) -> None:
    """Raise a `UserError` unless the weights can be had, and fit the network."""
    if (key := (identity(settings), settings.pretrained)) not in _checked:
        Backbone(settings, safetensors.torch.load(fetch_weights(settings)))
        _checked.add(key)
