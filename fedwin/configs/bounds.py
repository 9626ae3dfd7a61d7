"""Checks of one key's value. Each yields what is wrong with it, or nothing."""

import math
import re
from collections.abc import Iterator


def within(key: str, value: float | None, least: float, most: float = math.inf) -> Iterator[str]:
    if value is not None and not (least <= value <= most and math.isfinite(value)):
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        yield f"{key}={value} must be {bounds}"


def positive(key: str, value: float | None) -> Iterator[str]:
    if value is not None and not 0 < value < math.inf:
        yield f"{key}={value} must be above 0"


def one_of(key: str, value: str, choices: tuple[str, ...]) -> Iterator[str]:
    if value not in choices:
        yield f"{key}={value} must be one of {', '.join(choices)}"


def device_problems(device: str) -> Iterator[str]:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        yield f"device={device} must be auto, cpu, cuda, cuda:N or mps"
