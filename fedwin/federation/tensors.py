"""Files of named tensors with a JSON header, in the safetensors format. Nothing is pickled."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from fedwin.errors import UserError
from fedwin.federation.concerns import NOT_FINITE
from fedwin.files import check_format
from fedwin.words import counted

Tensors = dict[str, Tensor]

_CHECKSUM_KEY, _BLANK = rb"{\"crc32\": \"", b"00000000"  # as it stands in safetensors' own JSON


class DamagedFile(UserError):
    """Its bytes are not those that were written."""


def dump(header: dict[str, Any], tensors: Tensors) -> bytes:
    """The bytes of a file. Its header holds a CRC-32 of the whole, taken with zeros in its own place."""
    text = json.dumps({"crc32": _BLANK.decode(), **header}, allow_nan=False)
    content = safetensors.torch.save(tensors, {"fedwin": text})
    start = content.index(_CHECKSUM_KEY) + len(_CHECKSUM_KEY)
    return b"".join(
        [content[:start], b"%08x" % zlib.crc32(content), memoryview(content)[start + len(_BLANK) :]]
    )


def load(content: bytes, supported: int, source: Path | str) -> tuple[dict[str, Any], Tensors]:
    """The header, less its format number, and the tensors. The first release's files have no checksum."""
    try:
        tensors = safetensors.torch.load(content)
        length = int.from_bytes(content[:8], "little")
        header = json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["fedwin"])
        if (checksum := header.pop("crc32", None)) is not None:
            blanked = content.replace(_CHECKSUM_KEY + checksum.encode(), _CHECKSUM_KEY + _BLANK, 1)
            if zlib.crc32(blanked) != int(checksum, 16):
                raise ValueError("the checksum differs")
    except (SafetensorError, ValueError, KeyError, RecursionError) as error:
        raise DamagedFile(f"{source} is damaged or cut short.") from error
    check_format(header.pop("format", None), supported, source)
    return header, tensors


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    """Undo `prefixed`, leaving out tensors with another prefix."""
    start = f"{prefix}/"
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


def mismatch(found: Tensors, expected: Tensors) -> str | None:
    """Why `found` cannot stand in for `expected`, or None if it can."""
    for kind, names in (("missing", expected.keys() - found), ("unexpected", found.keys() - expected)):
        if names:
            return f"{counted(len(names), f'{kind} tensor')}, such as {min(names)!r:.80}"
    for name, tensor in expected.items():
        if found[name].shape != tensor.shape:
            return f"{name} has the shape {list(found[name].shape)}, not {list(tensor.shape)}"
        if found[name].dtype != tensor.dtype:
            return f"{name} has the type {found[name].dtype}, not {tensor.dtype}"
        if not (found[name].sum().isfinite() or found[name].isfinite().all()):  # a sum is far quicker
            return f"{name} {NOT_FINITE}"
        if name.endswith("running_var") and (found[name] < 0).any():
            return f"{name} holds a negative variance"
    return None
