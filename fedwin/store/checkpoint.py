"""The server's state, and its file: the only commit in a run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fedwin.errors import UserError
from fedwin.federation import tensors
from fedwin.federation.tensors import Tensors, prefixed, under
from fedwin.files import write_atomically

FORMAT = 1
LATEST, PREVIOUS = "checkpoint.safetensors", "checkpoint.previous.safetensors"


class Measurement(NamedTuple):
    """A row of `metrics.csv`. `view` is "site" or "unseen" for a score, and "" otherwise."""

    round: int
    site: str
    view: str
    metric: str
    value: float | None


@dataclass(frozen=True)
class Snapshot:
    """The model after a round. `accepted` is the round of each client's state that belongs with it."""

    round: int
    weights: Tensors
    summaries: Tensors = field(default_factory=dict)
    accepted: dict[str, int] = field(default_factory=dict)
    score: float | None = None


@dataclass(frozen=True)
class ServerState:
    classes: list[str]
    sites: dict[str, dict[str, Any]]  # what each training site said of its data
    latest: Snapshot
    best: Snapshot
    retained: dict[str, list[int]] = field(default_factory=dict)  # states that the previous checkpoint needs
    shares: dict[str, float] = field(default_factory=dict)
    gaps: dict[str, float] = field(default_factory=dict)
    history: list[Measurement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def needs(self, client: str) -> list[int]:
        """The rounds of a client's state that this checkpoint refers to."""
        return sorted({shot.accepted[client] for shot in (self.latest, self.best) if client in shot.accepted})


def save_checkpoint(folder: Path, state: ServerState) -> None:
    """Write the state atomically. The one before stays beside it, in case this one is ever damaged."""
    header: dict[str, Any] = {"format": FORMAT, **vars(state)}
    stored: Tensors = {}
    for name in ("latest", "best"):
        shot = header[name]
        header[name] = {"round": shot.round, "accepted": shot.accepted, "score": shot.score}
        if name == "latest" or shot.round != state.latest.round:
            stored |= prefixed(f"{name}/weights", shot.weights) | prefixed(
                f"{name}/summaries", shot.summaries
            )
    write_atomically(folder / LATEST, tensors.dump(header, stored), keep_old_as=folder / PREVIOUS)


def load_checkpoint(folder: Path) -> ServerState | None:
    """The last committed state, or None if no round was committed."""
    path = next((folder / name for name in (LATEST, PREVIOUS) if (folder / name).exists()), None)
    if path is None:
        return None
    try:
        header, stored = tensors.load(path.read_bytes(), FORMAT, path)
    except UserError as error:
        if path.name == LATEST and (folder / PREVIOUS).exists() and "damaged" in str(error):
            raise UserError(
                f"{error} Delete it, and resume goes on from {PREVIOUS}, a round earlier."
            ) from error
        raise
    last = header["latest"]["round"]
    for name in ("latest", "best"):
        source = "latest" if header[name]["round"] == last else name
        header[name] = Snapshot(
            weights=under(f"{source}/weights", stored),
            summaries=under(f"{source}/summaries", stored),
            **header[name],
        )
    header["history"] = [Measurement(*row) for row in header["history"]]
    return ServerState(**header)
