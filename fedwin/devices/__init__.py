"""Computing on a GPU without waiting for it: streams, copies and graphs. On a CPU each does nothing."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

GPU = "cuda"


def is_gpu(device: torch.device) -> bool:
    return device.type == GPU


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware has it. PyTorch's own test also counts a slow emulation."""
    return is_gpu(device) and torch.cuda.get_device_capability(device)[0] >= 8


def constant(make: Callable[..., Any]) -> Callable[..., Tensor]:
    """Turn `make(*key)`, which gives an array, into `get(device, *key)`, which copies it there once.

    The tensor is never freed, since a graph may hold its address.
    """

    @cache
    @wraps(make)
    def get(device: torch.device, *key: Any) -> Tensor:
        with torch.inference_mode(False):
            return torch.from_numpy(np.asarray(make(*key))).to(device)

    return get
