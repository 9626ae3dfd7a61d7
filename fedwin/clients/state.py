"""A site's private tensors, saved under (run, round) before it replies."""

from dataclasses import dataclass

from fedwin.clients.store import Store
from fedwin.errors import UserError
from fedwin.federation import tensors
from fedwin.federation.tensors import Tensors

FORMAT = 1


@dataclass(frozen=True)
class SiteState:
    run: str
    round: int
    tensors: Tensors

    def dump(self) -> bytes:
        return tensors.dump({"format": FORMAT, "run": self.run, "round": self.round}, self.tensors)

    def save(self, store: Store) -> None:
        store.write(_name(self.run, self.round), self.dump())

    @classmethod
    def load(cls, store: Store, run: str, number: int) -> "SiteState":
        name = _name(run, number)
        content = store.read(name)
        if content is None:
            raise UserError(f"The site's state {name} is missing. Restore the site's folder from a backup.")
        header, stored = tensors.load(content, FORMAT, name)
        return cls(header["run"], header["round"], stored)


def prune_states(store: Store, run: str, keep: list[int]) -> None:
    """Delete the run's states that the server will not ask for again."""
    for name in set(store.names(f"state/{run}")) - {_name(run, number) for number in keep}:
        store.delete(name)


def _name(run: str, number: int) -> str:
    return f"state/{run}/round-{number}.safetensors"
