"""The server's state, and its file: the only commit in a run."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fedwin.errors import UserError, os_errors
from fedwin.federation import tensors
from fedwin.federation.rounds import RuleState
from fedwin.federation.tensors import DamagedFile, Tensors, prefixed, under
from fedwin.files import read_tensor_file, write_atomically
from fedwin.migrations import upgrade_checkpoint

FORMAT = 2
LATEST, PREVIOUS = "checkpoint.safetensors", "checkpoint.previous.safetensors"
FROZEN = "frozen.safetensors"  # weights that every checkpoint of the run has in common
TENSOR_PARTS = ("weights", "summaries", "tensors")


class Measurement(NamedTuple):
    """A row of `metrics.csv`. `view` is "site" or "unseen" for a score, and "" otherwise."""

    round: int
    site: str
    view: str
    metric: str
    value: float | None


@dataclass(frozen=True, kw_only=True)
class Snapshot(RuleState):
    """The method's state after a round. `accepted` is the round of each client's state that goes with it."""

    round: int
    accepted: dict[str, int] = field(default_factory=dict)
    score: float | None = None


@dataclass(frozen=True)
class ServerState:
    classes: list[str]
    sites: dict[str, dict[str, Any]]  # what each training site said of its data
    latest: Snapshot
    best: Snapshot
    retained: dict[str, list[int]] = field(default_factory=dict)  # states that the previous checkpoint needs
    history: list[Measurement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    label_scale: dict[str, float] | None = None  # the fields of a `LabelScale`, fixed at the start

    def needs(self, client: str) -> list[int]:
        """The rounds of a client's state that this checkpoint refers to."""
        return sorted({each.accepted[client] for each in (self.latest, self.best) if client in each.accepted})


def save_checkpoint(folder: Path, state: ServerState, frozen: Collection[str] = ()) -> None:
    """Write the state atomically. The one before stays beside it, in case this one is ever damaged.

    The `frozen` weights are written once, beside the first, and left out for as long as they stay the same.
    """
    header: dict[str, Any] = {"format": FORMAT, **vars(state)}
    if frozen:
        header["frozen"] = frozen = _unchanged(folder, state, frozen)
    stored: Tensors = {}
    for name in ("latest", "best"):
        header[name] = dict(vars(header[name]))
        for part in TENSOR_PARTS:
            held = header[name].pop(part)
            if part == "weights":
                held = {key: tensor for key, tensor in held.items() if key not in frozen}
            if name == "latest":
                stored |= prefixed(f"latest/{part}", held)
            elif state.best.round != state.latest.round:  # safetensors refuses one tensor under two names
                stored |= prefixed(f"best/{part}", {key: tensor.clone() for key, tensor in held.items()})
    write_atomically(folder / LATEST, tensors.dump(header, stored), keep_old_as=folder / PREVIOUS)


def load_checkpoint(folder: Path) -> ServerState | None:
    """Return the last committed state, or None if no round was committed."""
    path = next((folder / name for name in (LATEST, PREVIOUS) if (folder / name).exists()), None)
    if path is None:
        return None
    try:
        with os_errors(f"Cannot read {path}"):
            header, stored = tensors.load(read_tensor_file(path), FORMAT, path)
    except DamagedFile as error:
        if path.name == LATEST and (folder / PREVIOUS).exists():
            raise UserError(
                f"{error} Delete it, and resume goes on from {PREVIOUS}, a round earlier."
            ) from error
        raise
    upgrade_checkpoint(header)
    last, left_out = header["latest"]["round"], header.pop("frozen", [])
    common = _frozen(folder) if left_out else {}
    frozen = {name: tensor for name, tensor in common.items() if name in left_out}
    for name in ("latest", "best"):
        source = "latest" if header[name]["round"] == last else name
        header[name] |= {part: under(f"{source}/{part}", stored) for part in TENSOR_PARTS}
        header[name]["weights"] |= frozen
        header[name] = Snapshot(**header[name])
    header["history"] = [Measurement(*row) for row in header["history"]]
    return ServerState(**header)


def _unchanged(folder: Path, state: ServerState, names: Collection[str]) -> list[str]:
    """Name the weights that are still as in the file of frozen ones, which the first checkpoint writes."""
    if not ((folder / FROZEN).exists() and any((folder / name).exists() for name in (LATEST, PREVIOUS))):
        first = {name: state.latest.weights[name] for name in names}
        write_atomically(folder / FROZEN, tensors.dump({"format": FORMAT}, first))
    stored, rounds = _frozen(folder), (state.latest.weights, state.best.weights)
    return sorted(name for name in stored if all(stored[name].equal(weights[name]) for weights in rounds))


def _frozen(folder: Path) -> Tensors:
    path = folder / FROZEN
    with os_errors(f"Cannot read {path}, which the checkpoint needs", "Restore it from a backup."):
        return tensors.load(read_tensor_file(path), FORMAT, path)[1]
