"""What a site's training images have paid, run by run. It is kept in the site's folder, and only grows."""

import json
import math
from dataclasses import asdict, dataclass, field, replace

from fedwin.clients.store import Store, read_record
from fedwin.configs.plan import Plan
from fedwin.configs.typed import Count, Natural, NonNegative, validate
from fedwin.federation.accounting import Mechanism, probe_noise

FORMAT = 1
BUDGET = "privacy.json"
COUNT_KEYS = ("privacy.epsilon", "privacy.delta", "seed", "data.val_fraction")  # a count rests on these


@dataclass(frozen=True)
class Account:
    """One run's. `epsilon` is what it has spent, at its own delta."""

    settings: dict[str, int | float]  # as `fixed_settings`
    data: list[str]  # each site's fingerprint
    images: dict[str, Count]  # each site's noisy count of training images
    rounds: Natural  # paid for
    epsilon: NonNegative
    probes: bool = False  # whether their sums are paid for

    def mechanism(self, plan: Plan) -> Mechanism:
        return Mechanism.of(plan, sum(self.images.values()))

    def paid(self, plan: Plan, rounds: int, probes: bool = False) -> "Account":
        probes |= self.probes
        return replace(
            self, rounds=rounds, probes=probes, epsilon=self.mechanism(plan).epsilon(rounds, probes)
        )


def fixed_settings(plan: Plan) -> dict[str, int | float]:
    """What the cost of a run rests on, and which images train. A run cannot change them."""
    probes = {"probe_noise": noise} if (noise := probe_noise(plan)) else {}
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

    @classmethod
    def load(cls, store: Store) -> "Budget":
        def checked(kept: dict[str, object]) -> "Budget":
            budget, problems = validate(cls, {"runs": kept["runs"]})
            if problems:
                raise ValueError(problems)
            return budget

        return read_record(store, BUDGET, FORMAT, checked) or cls()

    def save(self, store: Store, run: str, account: Account) -> None:
        runs = asdict(self)["runs"] | {run: asdict(account)}
        store.write(BUDGET, json.dumps({"format": FORMAT, "runs": runs}, indent=1).encode())

    def spent_beside(self, run: str) -> float:
        """Epsilons add up over runs, whichever images they used: a site cannot tell them apart."""
        return math.fsum(account.epsilon for other, account in self.runs.items() if other != run)

    def handed_to(self, run: str, plan: Plan, data: list[str]) -> "Budget":
        """A run that never trained hands its count to a second try, which then need not pay for another."""
        wanted = fixed_settings(plan)
        for other, account in () if run in self.runs else self.runs.items():
            same = all(account.settings.get(key) == wanted[key] for key in COUNT_KEYS)
            if same and account.data == data and not (account.rounds or account.probes):
                rest = {name: kept for name, kept in self.runs.items() if name != other}
                return Budget(rest | {run: replace(account, settings=wanted)})
        return self
