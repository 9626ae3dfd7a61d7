"""The one record of what a site's training images have paid, run by run. It only grows."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from fedwin.clients.instruction import Instruction
from fedwin.clients.private.first_format import upgraded
from fedwin.clients.sources import Source
from fedwin.clients.store import Store, read_record
from fedwin.configs.plan import Plan
from fedwin.configs.typed import Count, Natural, NonNegative, Share, Whole, validate
from fedwin.data import same_data
from fedwin.federation.accounting import Gaussians, Mechanism, Spent, Unit, probe_noise

FORMAT = 2
BUDGET = "privacy.json"
COUNT_KEYS = ("privacy.epsilon", "seed", "data.val_fraction")  # a count rests on these


@dataclass(frozen=True)
class Account:
    """One run's. `epsilon` is what it has spent, at its own delta."""

    settings: dict[str, int | float]  # as `fixed_settings`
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
        """What the site tells the server."""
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


def is_private(ins: Instruction) -> bool:
    """Whether the site trains in this run, and with differential privacy."""
    return ins.plan.privacy.epsilon is not None and not ins.request.unseen


def fixed_settings(plan: Plan) -> dict[str, int | float]:
    """What the cost of a run rests on, and which images train. A run cannot change them."""
    probes = {"probe_noise": round(noise, 9)} if (noise := probe_noise(plan)) else {}
    return probes | {
        "privacy.epsilon": plan.privacy.epsilon or 0,
        "privacy.delta": plan.privacy.delta,
        "seed": plan.seed,
        "data.val_fraction": plan.data.val_fraction,
        "rounds": plan.rounds,
        "train.epochs": plan.train.epochs,
        "train.batch_size": plan.train.batch_size,
    }


@dataclass(frozen=True)
class Budget:
    runs: dict[str, Account] = field(default_factory=dict)
    split: Split | None = None  # that of the first run. All later private runs keep it

    @classmethod
    def load(cls, store: Store) -> "Budget":
        def checked(kept: dict[str, Any]) -> "Budget":
            values = upgraded(kept["runs"], store) if kept["format"] == 1 else kept
            budget, problems = validate(cls, {"runs": values["runs"], "split": values["split"]})
            if problems:
                raise ValueError(problems)
            return budget

        return read_record(store, BUDGET, FORMAT, checked) or cls()

    def commit(self, store: Store, run: str, plan: Plan, account: Account) -> None:
        """Put the run's new account on disk, in one step."""
        split = self.split or Split(plan.seed, plan.data.val_fraction)
        after = Budget(self.runs | {run: replace(account, epsilon=account.spent().epsilon)}, split)
        store.write(BUDGET, json.dumps({"format": FORMAT, **asdict(after)}, indent=1).encode())

    @property
    def payments(self) -> int:
        """How many commits made this record. An older copy has fewer."""
        return sum(1 + account.rounds + account.probes for account in self.runs.values())

    def released_beside(self, run: str) -> list[Gaussians]:
        """By the other runs, whichever images they used: a site cannot tell them apart."""
        others = (account for other, account in self.runs.items() if other != run)
        return [each for a in others for each in a.mechanism.releases(a.rounds, a.probes, a.own_count)]

    def account_for(self, run: str, plan: Plan, sources: list[Source]) -> Account | None:
        """The run's own or, where a like run has paid for a count already, a new one with that count."""
        if run in self.runs:
            return self.runs[run]
        wanted = fixed_settings(plan)
        for other in self.runs.values():
            if (
                all(other.settings.get(key) == wanted[key] for key in COUNT_KEYS)
                and other.units == {source.name: source.unit for source in sources}
                and all(map(same_data, other.data, (source.fingerprint for source in sources)))
            ):
                return replace(new_account(plan, sources, other.images), own_count=False)
        return None

    def with_split(self, plan: Plan) -> Plan:
        """The plan by which to split the site, so that no run validates on what another has trained on."""
        if self.split is None:
            return plan
        return replace(
            plan, seed=self.split.seed, data=replace(plan.data, val_fraction=self.split.val_fraction)
        )


def new_account(plan: Plan, sources: list[Source], counts: dict[str, int]) -> Account:
    """That of a run which has released only these noisy `counts`."""
    return Account(
        settings=fixed_settings(plan),
        data=[source.fingerprint for source in sources],
        units={source.name: source.unit for source in sources},
        images=counts,
        mechanism=Mechanism.of(plan, sum(counts.values())),
    )
