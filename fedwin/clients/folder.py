"""A site's private files, and the records among them: its ledger, budget, secure sums and states."""

import io
import json
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from filelock import FileLock
from flwr.app import ConfigRecord, Context
from torch import Tensor

from fedwin import files
from fedwin.clients.old_formats import upgraded_budget
from fedwin.clients.setup import Setup
from fedwin.configs.typed import Count, Natural, NonNegative, Share, Whole, validate
from fedwin.errors import UserError
from fedwin.federation import tensors
from fedwin.federation.accounting import Mechanism, Spent, Unit
from fedwin.federation.secure.cohort import SITE_KEY
from fedwin.federation.tensors import Tensors, prefixed, under

LEDGER, BUDGET = "ledger.json", "privacy.json"
STATES, ROWS = "state/{run}", "secure/{run}/rows"  # each holds a file for each round
FROZEN = "frozen/{run}.safetensors"
FORMAT = 1  # of the files of tensors
MEMORY = "/memory"  # the prefix of a method's tensors in a state. No tensor of a model has such a name
MOST_BYTES = 2**30  # of a file without tensors, such as the scores of every image
STATE_KEY = "files"


@dataclass(frozen=True)
class Ledger:
    """What a site remembers for its policy's sake: its role in each run, and how much has left."""

    updates_sent: int
    roles: dict[str, str]  # by run: "train" or "unseen"
    paid: int = 0  # the payments that privacy.json held when the last reply left


@dataclass(frozen=True)
class SecureSumRecord:
    """What a site has agreed to in one run's secure sums."""

    threshold: int
    sums: dict[str, str]  # by round or "the probes": the digest of what it helped to unmask
    episodes: list[str] = field(default_factory=list)  # the digests of those that it has answered


@dataclass(frozen=True)
class Account:
    """One private run's entry in the budget. `epsilon` is what it has spent, at its own delta."""

    settings: dict[str, int | float]  # those that the run cannot change
    data: list[str]  # each site's fingerprint
    units: dict[str, Unit]  # what each site protects
    images: dict[str, Count]  # each site's noisy count of those
    mechanism: Mechanism
    own_count: bool = True  # or else an earlier run has paid for it
    rounds: Natural = 0  # how many are paid for
    last_round: Natural = 0  # the number of the latest of them
    probes: bool = False  # whether their sums are paid for
    replies: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each file that is paid for
    epsilon: NonNegative = 0.0

    @property
    def trained(self) -> bool:
        return bool(self.rounds or self.probes)

    def spent(self) -> Spent:
        """Return the cost as the site tells it to the server."""
        used = self.mechanism
        return Spent(
            epsilon=used.epsilon(self.rounds, self.probes),
            steps=self.rounds * used.steps,
            count_noise=used.count_noise,
            sample_rate=used.sample_rate or None,
            noise_multiplier=used.noise_multiplier or None,
            probe_noise=used.probe_noise if self.probes else None,
        )


@dataclass(frozen=True)
class Split:
    """The keys that decide which of a site's images train, and which are scored without noise."""

    seed: Whole
    val_fraction: Share


@dataclass(frozen=True)
class Budget:
    """The one record of what a site's training images have paid, run by run. It only grows."""

    runs: dict[str, Account]
    split: Split | None  # that of the first run. All later private runs keep it

    @property
    def payments(self) -> int:
        """How many writes made this record. An older copy has fewer."""
        return sum(1 + account.rounds + account.probes for account in self.runs.values())


class SiteState(NamedTuple):
    """A site's own tensors after a round."""

    tensors: Tensors  # the model's local ones
    memory: Tensors  # the method's


Record = TypeVar("Record", Ledger, SecureSumRecord, Budget)
_RECORDS: dict[type, tuple[str, int, Any]] = {  # each kind's file, format number and first value
    Ledger: (LEDGER, 1, Ledger(0, {})),
    SecureSumRecord: ("secure/{run}/promises.json", 1, SecureSumRecord(0, {})),
    Budget: (BUDGET, 2, Budget({}, None)),
}


class SiteFolder:
    """Names are relative, with forward slashes. A file that is absent reads as None, and opens as empty."""

    def __init__(self, root: Path) -> None:
        self.root = root
        files.make_folder(root)

    def names(self, folder: str) -> list[str]:
        found = (path for path in (self.root / folder).rglob("[!.]*") if path.is_file())
        return sorted(path.relative_to(self.root).as_posix() for path in found)

    def read(self, name: str) -> bytes | None:
        path = self.root / name
        if not path.exists():
            return None
        if path.suffix == ".safetensors":
            return files.read_tensor_file(path)
        return files.read_small(path, MOST_BYTES)

    def open(self, name: str) -> BinaryIO:
        path = self.root / name
        return files.open_regular(path) if path.exists() else io.BytesIO()

    def write(self, name: str, content: bytes) -> None:
        files.write_atomically(self.root / name, content)

    def append(self, name: str, content: bytes) -> None:
        files.append_line(self.root / name, content)

    def delete(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def locked(self) -> AbstractContextManager[object]:
        """Keep others who ask for this out of the folder meanwhile, in whichever process."""
        return FileLock(self.root / ".answering.lock", mode=0o600)

    def load(self, kind: type[Record], run: str = "") -> Record:
        """Return the site's checked record of that kind, or an empty one if it has none. Damage raises."""
        name, supported, empty = _RECORDS[kind]
        name = name.format(run=run)
        if (content := self.read(name)) is None:
            return empty
        try:
            values = json.loads(content)
            files.check_format(values["format"], supported, name)
            if name == BUDGET and values["format"] == 1:
                replies = {reply: self.read(reply) or b"" for reply in self.names("private")}
                values = upgraded_budget(values["runs"], replies)
            known = {key.name: values[key.name] for key in fields(kind) if key.name in values}
            record, problems = validate(kind, known)
            if problems:
                raise ValueError(problems)
        except UserError:
            raise
        except (ValueError, KeyError, TypeError, ArithmeticError) as error:
            raise UserError(f"The site's {name} is damaged. Put back its latest copy.") from error
        return record

    def save(self, record: Record, run: str = "") -> None:
        """Replace a record in one step. A secure-sum record belongs to a `run`."""
        name, number, _ = _RECORDS[type(record)]
        text = json.dumps({"format": number, **asdict(record)}, indent=1 if name == BUDGET else None)
        self.write(name.format(run=run), text.encode())

    def state(self, run: str, number: int) -> SiteState:
        stored = self._read_tensors(_round_file(STATES, run, number))
        local = {name: tensor for name, tensor in stored.items() if not name.startswith(MEMORY)}
        return SiteState(local, under(MEMORY, stored))

    def save_state(self, run: str, number: int, state: SiteState, keep: Iterable[int] = ()) -> None:
        """Store a round's state, and delete the run's others but those of the rounds to `keep`."""
        stored = state.tensors | prefixed(MEMORY, state.memory)
        content = tensors.dump({"format": FORMAT, "run": run, "round": number}, stored)
        self._write_round(STATES, run, number, content, keep)

    def bank_row(self, run: str, number: int) -> Tensor:
        """Return the row that the site added to a round's secure sum. A later round's file may hold it."""
        wanted = _round_file(ROWS, run, number)
        for name in (wanted, *self.names(ROWS.format(run=run))):
            content = self.read(name)
            if content is not None and str(number) in (rows := tensors.load(content, FORMAT, name)[1]):
                return rows[str(number)]
        raise UserError(f"The site's {wanted} is missing. Restore the site's folder from a backup.")

    def save_bank_rows(self, run: str, number: int, rows: dict[int, Tensor], keep: Iterable[int]) -> None:
        """Store the site's `rows`, by round, in round `number`'s file. Those of calibration always stay."""
        content = tensors.dump({"format": FORMAT}, {str(key): row for key, row in rows.items()})
        self._write_round(ROWS, run, number, content, [0, *keep])

    def with_frozen(self, run: str, sent: Tensors, frozen: set[str]) -> Tensors:
        """Make the weights that were `sent` whole. The server sends the `frozen` ones once, to be stored."""
        name = FROZEN.format(run=run)
        if frozen - sent.keys():
            return self._read_tensors(name) | sent
        if frozen:
            self.write(name, tensors.dump({"format": FORMAT}, {key: sent[key] for key in frozen}))
        return sent

    def frozen(self, run: str) -> Tensors:
        """Return the frozen weights that the site has stored for a run: none, if they are lost."""
        try:
            return self._read_tensors(FROZEN.format(run=run))
        except UserError:
            return {}

    def _read_tensors(self, name: str) -> Tensors:
        if (content := self.read(name)) is None:
            raise UserError(f"The site's state {name} is missing. Restore that file from a backup.")
        return tensors.load(content, FORMAT, name)[1]

    def _write_round(self, folder: str, run: str, number: int, content: bytes, keep: Iterable[int]) -> None:
        """Write a round's file, and delete the folder's others but those of the rounds to `keep`.

        A site retains what either of the server's two checkpoints can ask of it. Each has a latest and a best
        round, and for both names the site's last accepted round (`ServerState.needs`, and `retained` for the
        earlier checkpoint). Every request lists those in `keep`, and any other round's files may go.

        So an accepted round's files must stand alone. Its state is whole. Its rows hold the site's row of
        whichever bank the server has after it: the round's own, or the one that the site was sent, which the
        server keeps if too few summaries come. That holds even if the site added no row in the round.
        """
        self.write(_round_file(folder, run, number), content)
        needed = {_round_file(folder, run, kept) for kept in (number, *keep)}
        for name in set(self.names(folder.format(run=run))) - needed:
            self.delete(name)

    def kit_file(self, name: str) -> bytes:
        """Return a file that only a kit has."""
        if (content := self.read(name)) is None:
            raise UserError(f"Secure aggregation needs {name}. Make the site's kit its folder.")
        return content

    def signing_key(self) -> ec.EllipticCurvePrivateKey:
        content = self.kit_file(SITE_KEY)
        if b"OPENSSH" in content:
            key: object = serialization.load_ssh_private_key(content, None)
        else:
            key = serialization.load_pem_private_key(content, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise UserError(f"The site's {SITE_KEY} is not an ECDSA key.")
        return key


def _round_file(folder: str, run: str, number: int) -> str:
    return f"{folder.format(run=run)}/round-{number}.safetensors"


class ContextFolder(SiteFolder):
    """The files of a site that has no disk of its own. They travel in `Context.state`."""

    def __init__(self, context: Context) -> None:
        self.files = context.state.config_records.setdefault(STATE_KEY, ConfigRecord())

    def names(self, folder: str) -> list[str]:
        return sorted(name for name in self.files if not folder or name.startswith(f"{folder}/"))

    def read(self, name: str) -> bytes | None:
        return cast(bytes | None, self.files.get(name))

    def open(self, name: str) -> BinaryIO:
        return io.BytesIO(self.read(name) or b"")

    def write(self, name: str, content: bytes) -> None:
        self.files[name] = content

    def append(self, name: str, content: bytes) -> None:
        earlier = self.read(name) or b""
        if earlier and not earlier.endswith(b"\n"):
            earlier += b"\n"
        self.files[name] = earlier + content

    def delete(self, name: str) -> None:
        self.files.pop(name, None)

    def locked(self) -> AbstractContextManager[object]:
        return nullcontext()


def open_folder(context: Context) -> SiteFolder:
    folder = Setup.of(context).folder
    return ContextFolder(context) if folder is None else SiteFolder(Path(folder))
