"""A site's own tensors, saved under (run, round) before it replies, and the run's frozen ones."""

from dataclasses import dataclass, field

from fedwin.clients.store import Store
from fedwin.errors import UserError
from fedwin.federation import tensors
from fedwin.federation.tensors import Tensors, prefixed, under

FORMAT = 1
MEMORY = "/memory"  # no tensor of a model has such a name


@dataclass(frozen=True)
class SiteState:
    run: str
    round: int
    tensors: Tensors  # the model's local ones
    memory: Tensors = field(default_factory=dict)  # the method's

    def dump(self) -> bytes:
        return tensors.dump(
            {"format": FORMAT, "run": self.run, "round": self.round},
            self.tensors | prefixed(MEMORY, self.memory),
        )

    def save(self, store: Store) -> None:
        store.write(_name(self.run, self.round), self.dump())

    @classmethod
    def load(cls, store: Store, run: str, number: int) -> "SiteState":
        stored = _read(store, _name(run, number))
        local = {name: tensor for name, tensor in stored.items() if not name.startswith(MEMORY)}
        return cls(run, number, local, under(MEMORY, stored))


def with_frozen(store: Store, run: str, sent: Tensors, frozen: set[str]) -> Tensors:
    """The weights that were `sent`, made whole. The server sends the `frozen` ones once, to be stored."""
    name = f"frozen/{run}.safetensors"
    if frozen - sent.keys():
        return _read(store, name) | sent
    if frozen:
        store.write(name, tensors.dump({"format": FORMAT}, {key: sent[key] for key in frozen}))
    return sent


def prune_states(store: Store, run: str, keep: list[int]) -> None:
    """Delete the run's states that the server will not ask for again."""
    for name in set(store.names(f"state/{run}")) - {_name(run, number) for number in keep}:
        store.delete(name)


def _read(store: Store, name: str) -> Tensors:
    if (content := store.read(name)) is None:
        raise UserError(f"The site's state {name} is missing. Restore that file from a backup.")
    return tensors.load(content, FORMAT, name)[1]


def _name(run: str, number: int) -> str:
    return f"state/{run}/round-{number}.safetensors"
