"""Reading the tensors of a safetensors file or a training checkpoint, without running anything of it."""

import itertools
import os
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedwin.errors import UserError
from fedwin.files import SMALL

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

_USUAL_KEYS = ("state_dict", "model")
_MOST_DEPTH, _MOST_HOLDERS, _LONGEST_LIST = 4, 1000, 16  # of the search for tensors
_MOST_INFLATION = 20  # trained weights hardly compress, and torch.save does not try

_TRAINING_STATE = re.compile("optim|sched|scaler|rng|callbacks|loops", re.IGNORECASE)
# The settings, paths and scores that training scripts keep beside the weights.
_RECORDS = re.compile(
    r"(argparse|collections|datetime|easydict|lightning\w*|ml_collections|mmengine|numpy|omegaconf|pathlib"
    r"|pytorch_lightning|typing|yacs)\..*|types\.SimpleNamespace|torch\.torch_version\.TorchVersion"
    r"|builtins\.(bool|dict|float|frozenset|int|list|long|range|slice|str|tuple|unicode)"
)
_SAVE_AGAIN = "Where it was trained, save the weights alone: torch.save(model.state_dict(), FILE)."


class _Record:
    """Stands in for a class or function that a checkpoint names, so that the real one never runs."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()  # which takes an object's items and attributes alike


class _Items:
    """Stands in for a sequence that is not a list."""

    def __new__(cls, *_: Any) -> Any:
        return []


class _Pickled:
    """Stands in for a NumPy array or its type, and keeps what the checkpoint says of it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def numbers(self) -> "np.ndarray | None":
        """Return the array, if this is one of plain numbers."""
        import numpy as np

        match self.state:
            case (_, shape, _Pickled() as kind, fortran, bytes() as content):
                if re.fullmatch(r"[biuf][1248]", kind.arguments[0]):
                    native = np.dtype(kind.arguments[0])
                    flat = np.frombuffer(content, native.newbyteorder(kind.state[1]))
                    return flat.reshape(shape, order="F" if fortran else "C").astype(native, order="C")
        return None


_STAND_INS: dict[str, type] = {
    "argparse.Namespace": _Record,
    "collections.deque": _Items,
    "numpy.ndarray": _Record,
    "numpy.dtype": _Pickled,
    **{f"numpy.{core}.multiarray.scalar": _Record for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray._reconstruct": _Pickled for core in ("core", "_core")},
}


def check_size(path: Path, stated: int) -> None:
    """Refuse weights that take over half of the memory, which must hold a network beside them."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**36
    if stated > memory / 2:
        raise UserError(
            f"{path} holds {stated / 1e9:,.0f} GB, over half of this machine's memory. "
            "Choose a smaller network, or save its weights without the rest of the checkpoint."
        )


def read_weights(path: Path) -> dict[str, "Tensor"]:
    """Return the file's tensors. Where a checkpoint nests them, their names start with the keys above."""
    from safetensors.torch import load_file

    try:
        tensors = load_file(path) if path.suffix == ".safetensors" else _networks(_unpickled(path))
    except UserError:
        raise
    except MemoryError as error:
        raise UserError(f"model.pretrained: {path} is too large for this machine's memory.") from error
    except Exception as error:  # a damaged pickle can raise any kind
        raise UserError(
            f"model.pretrained: {path} is not a safetensors file or a state dict. {_remedy(path)}"
        ) from error
    if not tensors:
        raise UserError(f"model.pretrained: {path} holds no named tensors. {_SAVE_AGAIN}")
    check_size(path, sum(tensor.numel() * tensor.element_size() for tensor in tensors.values()))
    return tensors


def _remedy(path: Path) -> str:
    if os.access(path, os.R_OK):
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                return "It is only Git LFS's pointer to one. Run: git lfs pull"
        return f"If it was cut short, copy it again. {_SAVE_AGAIN}"
    return "This user may not read it."


def _unpickled(path: Path) -> Any:
    import torch

    stand_ins = dict(_STAND_INS)
    if zipfile.is_zipfile(path):
        _check_archive(path)
        named = set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        if code := sorted(name for name in named if not _RECORDS.fullmatch(name)):
            raise UserError(
                f"model.pretrained: {path} holds Python objects, such as {code[0]!r:.80}, and reading "
                f"those would run code. {_SAVE_AGAIN}"
            )
        stand_ins = dict.fromkeys(named, _Record) | stand_ins
    with torch.serialization.safe_globals([(kind, name) for name, kind in stand_ins.items()]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _check_archive(path: Path) -> None:
    """Refuse a checkpoint by its table of contents, before anything is unpacked."""
    with zipfile.ZipFile(path) as archive:
        records = archive.infolist()
    if any(record.filename.endswith("/constants.pkl") for record in records):
        raise UserError(f"model.pretrained: {path} is a TorchScript program, which is code. {_SAVE_AGAIN}")
    stated = sum(record.file_size for record in records)
    check_size(path, stated)
    if stated > max(SMALL, _MOST_INFLATION * path.stat().st_size):
        raise UserError(
            f"model.pretrained: {path} would unpack to {stated / 1e6:,.0f} MB, too large for a checkpoint "
            f"of its size. {_SAVE_AGAIN}"
        )


def _networks(checkpoint: Any) -> dict[str, "Tensor"]:
    """Return the tensors under the usual key, unless those are a small part; or all but the optimiser's."""
    every = dict(_tensors({"": checkpoint}, _MOST_DEPTH))
    if isinstance(checkpoint, dict):
        usual = next((checkpoint[key] for key in _USUAL_KEYS if key in checkpoint), None)
        if isinstance(usual, dict) and 10 * len(found := dict(_tensors({"": usual}, depth=1))) > len(every):
            return found
    return every


def _tensors(holders: dict[str, Any], depth: int) -> Iterator[tuple[str, "Tensor"]]:
    """Yield the tensors in each holder, and in what it holds in turn, with their dotted names."""
    import torch

    inner: dict[str, Any] = {}
    for prefix, holder in itertools.islice(holders.items(), _MOST_HOLDERS):
        entries = enumerate(holder[:_LONGEST_LIST]) if isinstance(holder, list | tuple) else ()
        for key, value in holder.items() if isinstance(holder, dict) else entries:
            name = prefix + str(key).removeprefix("module.")
            if isinstance(value, _Pickled) and (numbers := value.numbers()) is not None:
                yield name, torch.from_numpy(numbers)
            elif torch.is_tensor(value):
                yield name, value
            elif isinstance(value, dict | list | tuple) and not _TRAINING_STATE.search(name):
                inner[f"{name}."] = value
    if depth > 1:
        yield from _tensors(inner, depth - 1)
