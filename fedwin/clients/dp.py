"""Differential privacy at the gate: what depends on training images is paid for, or withheld.

A reply is written to its file first. One write of `privacy.json` then pays for it and records the file's
digest. A file that the record does not name was never sent, and counts for nothing.

Four witnesses show that the record was lost or rolled back: the ledger, the audit log, a mark outside the
site's folder and, within a run, the server.
"""

import hashlib
import json
import math
import os
import re
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fedwin.clients import handlers, probing
from fedwin.clients.audit import AUDIT, endings
from fedwin.clients.client import Client, Refusal
from fedwin.clients.disclosure import Disclosure, Runs
from fedwin.clients.dp_sgd import normal, trainable
from fedwin.clients.folder import BUDGET, FORMAT, Account, Budget, Split
from fedwin.clients.old_formats import payments_in_old_log
from fedwin.clients.sources import Opener, Source, load_source
from fedwin.clients.training import train_privately
from fedwin.configs.data_schema import DataConfig
from fedwin.configs.plan import Plan
from fedwin.data import Preprocessing, Site, same_data, split_site
from fedwin.errors import UserError
from fedwin.federation import accounting, protocol, tensors
from fedwin.federation.protocol import DataReport, Evaluation, Packet, Update
from fedwin.federation.secure.cohort import SITE_KEY
from fedwin.federation.tensors import Tensors
from fedwin.files import read_small, write_atomically
from fedwin.probes.model import layout_of
from fedwin.probes.sums import WeighedChunks, groups_of, noisy_sums
from fedwin.words import counted

CONSENT = "expose_private_images"
MAY_PAY = (protocol.DESCRIBE, protocol.KEYS, protocol.TRAIN, protocol.SUMS)
COUNT_KEYS = ("privacy.epsilon", "seed", "data.val_fraction")  # a count rests on these
_PAID = re.compile(rb'"paid": ?(\d+)')
_REMEDY = (
    "Put back the latest copy, as an older one is refused too. If there is none, go on in a new kit, and "
    f"lower its max_epsilon by what the lines of {AUDIT} say was spent."
)


def privacy_of(client: Client, inner: Disclosure) -> "Privacy":
    """Choose the protection for a request. An unseen site's scores carry no noise in any run."""
    noisy = client.plan.privacy.epsilon is not None and not client.request.unseen
    return DifferentialPrivacy(client, inner) if noisy else Privacy(client, inner)


def allows_exact_counts(client: Client, plans: list[Plan]) -> bool:
    """Tell whether the site has never trained with noise, demands none, and gets none from these plans."""
    private = client.policy.max_epsilon is not None or any(plan.privacy.epsilon is not None for plan in plans)
    witnessed = Privacy(client, Disclosure(client)).witness()
    return not (private or witnessed or client.store.load(Budget).runs)


def admit_study(client: Client, runs: Runs) -> None:
    """Refuse a study that would expose images which train with noise, or whose runs overdraw the budget."""
    policy, accounts = client.policy, client.store.load(Budget).runs
    private = [(plan, run) for plan, run in runs if plan.privacy.epsilon is not None and not run.unseen]
    protected = private or any(account.trained for account in accounts.values())
    if protected and len(private) < len(runs) and CONSENT not in policy.consents:
        raise Refusal(
            "private_images",
            "the study would read, without noise, images that train with differential privacy. Hold other "
            f"sites out, or give up that protection: list {CONSENT} in the policy's consents.",
        )
    if policy.max_epsilon is None or not private:
        return
    releases = _releases_beside(accounts, {run.run for _, run in private})
    for plan, run in private:
        releases += _whole_run(plan, accounts.get(run.run))
    if (total := accounting.tight_epsilon(releases, policy.max_delta)) > policy.max_epsilon + 1e-9:
        raise Refusal(
            "max_epsilon",
            f"the study's {counted(len(private), 'run')} would bring what the site has spent to "
            f"{total:.4g}, and the policy allows {policy.max_epsilon:g}.",
        )


def _releases_beside(accounts: dict[str, Account], runs: set[str]) -> list[Any]:
    """Return what all other runs than these have released."""
    return [
        release
        for run, other in accounts.items()
        if run not in runs
        for release in other.mechanism.releases(other.rounds, other.probes, other.own_count)
    ]


def _whole_run(plan: Plan, account: Account | None) -> list[Any]:
    """Return what a run releases in all. Without an account, its steps follow from a count yet to come."""
    if account:
        return account.mechanism.releases(plan.rounds, count=account.own_count)
    return [accounting.Gaussians(accounting.gaussian_noise(plan.privacy.epsilon or 0, plan.privacy.delta))]


def open_with_split(opener: Opener, client: Client) -> list[Source]:
    """Open the client's sites. All private runs split alike, so none validates on what another trained on."""
    plan, run = client.plan, client.request.run
    if plan.privacy.epsilon is None:
        return opener(client.setup, plan, run, load_source)
    if split := client.store.load(Budget).split:
        plan = replace(plan, seed=split.seed, data=replace(plan.data, val_fraction=split.val_fraction))
    return opener(client.setup, plan, run, _load_by_name)


def _load_by_name(site: Site, data: DataConfig, seed: int) -> Source:
    """Split a site so that no training image decides which others validate, and no patient does both."""
    images = site.images(Preprocessing.of(data))
    train, validation = split_site(site, val_fraction=data.val_fraction, seed=seed, by_name=True)
    source = Source(site, images, train, validation)
    trained = set(source.patients[train]) - {""}
    apart = [patient not in trained for patient in source.patients[validation]]
    return replace(source, validation=validation[apart])


class Privacy:
    """A request without noise. It must still leave alone the images that earlier private runs protect."""

    allows_summaries = True

    def __init__(self, client: Client, inner: Disclosure) -> None:
        self.client, self.inner = client, inner
        self.plan, self.run, self.store = client.plan, client.request.run, client.store

    @cached_property
    def budget(self) -> Budget:
        return self.store.load(Budget)

    def lock(self) -> AbstractContextManager[object]:
        """Keep other requests from the budget while this one may change it."""
        return nullcontext()

    def admit(self) -> None:
        client, unseen = self.client, self.client.request.unseen
        # A dry run shows both roles in turn, so its own training must not stand in the way of its scores.
        reads_images = not unseen or ("evaluate" in client.policy.roles and not client.setup.dry_run)
        if not reads_images or client.kind == protocol.BUNDLE or CONSENT in client.policy.consents:
            return
        self._require_latest()
        if any(account.trained for account in self.budget.runs.values()):
            raise Refusal(
                "private_images",
                f"the site's images have trained with differential privacy, and this run would "
                f"{'score' if unseen else 'train on'} them without noise. To give up that "
                f"protection, list {CONSENT} in the policy's consents. To receive models unscored, "
                "take evaluate out of its roles.",
            )

    def open_account(self) -> None:
        """Pay for what every reply of the run rests on."""

    def stated_images(self) -> int:
        """Return the training count that the site may tell."""
        return self.client.train_images

    def answer(self) -> Packet[Any]:
        """An unseen site in a private run sends its scores, and no evidence: nothing would pay for it."""
        reply = self.inner.answer()
        if self.plan.privacy.epsilon is None or not isinstance(reply.header, Evaluation):
            return reply
        return Packet(_with_each_site(reply.header, evidence=None))

    def witness(self) -> int:
        """Return the number of payments, for the ledger and the audit log."""
        return self._witnessed

    @cached_property
    def _witnessed(self) -> int:
        """The most payments that the site is known to have made."""
        return max(self.client.ledger.paid, self._audited(), self._marked())

    def _require_latest(self) -> None:
        """Refuse unless the record holds every witnessed payment, and every round that the server has."""
        if self.budget.payments < self._witnessed:
            raise Refusal(
                "privacy_record",
                f"{BUDGET} is lost or rolled back: it holds {counted(self.budget.payments, 'payment')}, "
                f"and the site has made {self._witnessed}. {_REMEDY}",
            )
        account, accepted = self.budget.runs.get(self.run), self.client.request.state_round or 0
        trains = self.plan.privacy.epsilon is not None and self.plan.has_network
        if trains and accepted > (account.last_round if account else 0):
            raise Refusal(
                "privacy_record",
                f"{BUDGET} is lost or rolled back: it lacks round {accepted}, which the server has. "
                f"{_REMEDY}",
            )

    def _audited(self) -> int:
        """Return the payments that the audit log's last reply knew of."""
        with self.store.open(AUDIT) as log:
            for lines in endings(log):
                if paid := [int(found[1]) for found in map(_PAID.search, lines) if found]:
                    return paid[-1]
            log.seek(0)
            return payments_in_old_log(log)

    def _marked(self) -> int:
        file = self._mark_file()
        with suppress(OSError, ValueError):
            return int(read_small(file)) if file else 0
        return 0

    def _mark_file(self) -> Path | None:
        """Find the mark. A simulated site has none: copies of a run's folder are the user's to resume."""
        setup = self.client.setup
        if setup.folder is None or setup.simulated:
            return None
        place = os.fsencode(Path(setup.folder).resolve() / setup.name)
        name = _hash(place + (self.store.read(SITE_KEY) or b""))[:32]
        data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
        return Path(os.path.expanduser(data), "fedwin", "budgets", name)  # noqa: PTH111  (there may be no home)


class DifferentialPrivacy(Privacy):
    """A request to a site that trains with differential privacy."""

    allows_summaries = False

    @property
    def account(self) -> Account:
        return self.budget.runs[self.run]

    def lock(self) -> AbstractContextManager[object]:
        return self.store.locked()

    def admit(self) -> None:
        setup = self.client.setup
        if setup.folder is None and not (setup.simulated or setup.dry_run):
            raise Refusal("folder", f"a private run must keep {BUDGET} on disk. Give the Hospital a folder=.")
        self._require_latest()
        now = _fixed_settings(self.plan)
        then = self.account.settings if self.run in self.budget.runs else now
        if changed := [key for key in now | then if then.get(key) != now.get(key)]:
            raise Refusal("settings", f"{', '.join(changed)} cannot change within a private run.")
        if self.client.kind in MAY_PAY:
            self._require_room()

    def _require_room(self) -> None:
        """Refuse unless the whole run fits beside the others, whichever images those used."""
        most, delta = self.client.policy.max_epsilon, self.client.policy.max_delta
        others = _releases_beside(self.budget.runs, {self.run})
        if most is None or not others:
            return
        own = _whole_run(self.plan, self.budget.runs.get(self.run) or self._account_with_earlier_count())
        if (total := accounting.tight_epsilon(others + own, delta)) > most + 1e-9:
            raise Refusal(
                "max_epsilon",
                f"other runs have spent {accounting.tight_epsilon(others, delta):.4g}, this one would bring "
                f"that to {total:.4g}, and the policy allows {most:g}.",
            )

    def open_account(self) -> None:
        """Give the run its account, if it has none yet. That pays for the counts."""
        if self.run in self.budget.runs:
            return
        if self.client.kind != protocol.DESCRIBE and self.run not in self.client.ledger.roles:
            raise Refusal("privacy_record", f"{BUDGET} has no account of this run. Put back its latest copy.")
        if (account := self._account_with_earlier_count()) is None:
            noise = accounting.count_noise(self.plan.privacy.epsilon or 0)
            exact = {source.name: len(source.train_units(source.unit)) for source in self.client.sources}
            counts = {name: max(round(count + noise * normal(()).item()), 1) for name, count in exact.items()}
            account = self._new_account(counts)
        self._commit(account)

    def _account_with_earlier_count(self) -> Account | None:
        """Return a new account with the count that a like run has paid for, if there is such a run."""
        wanted, sources = _fixed_settings(self.plan), self.client.sources
        for other in self.budget.runs.values():
            if (
                all(other.settings.get(key) == wanted[key] for key in COUNT_KEYS)
                and other.units == {source.name: source.unit for source in sources}
                and all(map(same_data, other.data, (source.fingerprint for source in sources)))
            ):
                return replace(self._new_account(other.images), own_count=False)
        return None

    def _new_account(self, counts: dict[str, int]) -> Account:
        return Account(
            settings=_fixed_settings(self.plan),
            data=[source.fingerprint for source in self.client.sources],
            units={source.name: source.unit for source in self.client.sources},
            images=counts,
            mechanism=accounting.Mechanism.of(self.plan, sum(counts.values())),
        )

    def _commit(self, account: Account) -> None:
        """Put the run's new account on disk, in one step."""
        split = self.budget.split or Split(self.plan.seed, self.plan.data.val_fraction)
        account = replace(account, epsilon=account.spent().epsilon)
        after = Budget(self.budget.runs | {self.run: account}, split)
        self.store.save(after)
        self.budget = after

    def stated_images(self) -> int:
        return sum(self.account.images.values())

    def answer(self) -> Packet[Any]:
        """Return a reply that is paid for on disk, or that rests on validation images alone."""
        kind, bare = self.client.kind, Update(nonce=self.client.request.nonce)
        if kind in (protocol.BACKBONE, protocol.BUNDLE):
            return self.inner.answer()
        if kind == protocol.DESCRIBE:
            return self._with_noisy_counts(self.inner.answer().header)
        try:
            if self.plan.has_network:
                self.client.learner.dp_sgd  # noqa: B018  (making it checks that the method and the model comply)
        except UserError as error:
            raise Refusal("settings", str(error)) from error
        if kind == protocol.TRAIN:
            return Packet(bare, self._trained())
        if kind == protocol.SUMS:
            return Packet(bare, statistics=self._summed())
        header = self.inner.answer(self._episode if kind == protocol.EPISODE else None).header
        if not isinstance(header, Evaluation):
            return Packet(bare)
        return Packet(_with_each_site(header, spent=self.account.spent(), evidence=None))

    def witness(self) -> int:
        """Also leave the mark, which outlasts a restore of the whole folder. A home may be read-only."""
        paid, file = self.budget.payments, self._mark_file()
        if file and paid > self._marked():
            with suppress(UserError, OSError):
                write_atomically(file, str(paid))
        return paid

    def _with_noisy_counts(self, report: DataReport) -> Packet[DataReport]:
        counts, units = self.account.images, self.account.units
        sites = {
            name: facts.model_copy(update={"train_images": counts[name], "unit": units[name]})
            for name, facts in report.sites.items()
        }
        return Packet(report.model_copy(update={"sites": sites}))

    def _trained(self) -> Tensors:
        """Train a round once. Held again, it gets the same weights, which tell nothing new."""
        client, account, number = self.client, self.account, self.client.request.round
        name = f"private/{self.run}/round-{number % 2}.safetensors"  # a resume goes back one at most
        start = {key: tensor for key, tensor in client.weights.items() if key in client.learner.roles.shared}
        asked = {
            "question": json.dumps([number, _hash(safetensors.torch.save(start))]),
            "basis": self._basis({key: tensor for key, tensor in client.weights.items() if key not in start}),
        }
        if number <= account.last_round:
            return self._kept(name, asked, f"round {number}")
        if account.rounds >= self.plan.rounds:
            spent = counted(account.rounds, "round")
            raise Refusal("already_paid", f"the run has spent its budget on {spent}.")
        trained = self.inner.answer(partial(handlers.train, loop=self._dp_sgd)).weights
        model = client.learner.model
        learnt = {id(parameter) for parameter in trainable(model).values()}
        names = (key for key, each in model.named_parameters(remove_duplicate=False) if id(each) in learnt)
        weights = start | {key: trained[key] for key in names}  # a buffer goes back as it came
        self._pay(replace(account, rounds=account.rounds + 1, last_round=number), name, asked, weights)
        return weights

    def _dp_sgd(self, client: Client, seed: int) -> float:
        """Train the model with no use of the `seed`, which the server knows, and tell no loss."""
        train_privately(client.learner, client.sources, self.account, client.request.round)
        return math.nan

    def _summed(self) -> Tensors:
        """Make the probes' one release. Whoever asks again gets the same."""
        name, asked = self._sums_file()
        if not self.account.probes:
            sums = self.inner.answer(partial(probing.sums, of=self._noisy_sums)).statistics
            if not sums:
                return {}
            self._pay(replace(self.account, probes=True), name, asked, sums)
        return self._released_sums() if self.client.policy.summaries else {}

    def _noisy_sums(self, client: Client, source: Source) -> Tensor:
        """Sum a site's features with noise. A patient's images are weighed to count as one together."""
        layout, task = layout_of(self.plan), client.learner.task
        targets = task.coded(source.targets(task))
        weights, noise = torch.zeros(len(targets), dtype=torch.float64), accounting.probe_noise(self.plan)
        assert noise is not None
        for rows in source.train_units(self.account.units[source.name]):
            weights[rows] = 1 / len(rows)

        def chunks() -> WeighedChunks:
            for part, features in probing.features_of(client, source, source.train):
                yield features, groups_of(targets[part], layout.classes), weights[part]

        return layout.flat(noisy_sums(chunks, layout, noise, normal))

    def _episode(self, client: Client) -> Packet[Evaluation]:
        """Hold an episode that rests on the released sums, and on no other use of training images."""
        noise = accounting.probe_noise(self.plan)
        return probing.episode(client, lambda _, source: self._released_sums()[source.name], noise)

    def _released_sums(self) -> Tensors:
        return self._kept(*self._sums_file(), "the probes' sums")

    def _sums_file(self) -> tuple[str, dict[str, str]]:
        """Return the name of the file that keeps the released sums, and what they answer."""
        return f"private/{self.run}/sums.safetensors", {"basis": self._basis({})}

    def _pay(self, account: Account, name: str, asked: dict[str, str], reply: Tensors) -> None:
        """Keep the reply to what was `asked` under `name`, and commit the account that pays for it."""
        content = tensors.dump({"format": FORMAT, **asked}, reply)
        self.store.write(name, content)
        self._commit(replace(account, replies=account.replies | {name: _hash(content)}))

    def _kept(self, name: str, asked: dict[str, str], what: str) -> Tensors:
        """Return the reply that is paid for. Given to another question, it would defeat a sum's binding."""
        content = self.store.read(name) or b""
        if _hash(content) != self.account.replies.get(name):
            raise Refusal(
                "already_paid",
                f"{name} is not the reply that was paid for {what}. Put it back, or start a new run.",
            )
        header, reply = tensors.load(content, FORMAT, name)
        if not header.items() <= asked.items():
            raise Refusal(
                "already_paid", f"{what} came from other weights or settings before. Start a new run."
            )
        return reply

    def _basis(self, frozen: Tensors) -> str:
        """Hash the settings and the frozen weights. `train.graph` may change when a run resumes."""
        plan = replace(self.plan, train=replace(self.plan.train, graph="auto"))
        return _hash(plan.to_json().encode() + safetensors.torch.save(frozen))


def _with_each_site(evaluation: Evaluation, **fields: Any) -> Evaluation:
    sites = {name: site.model_copy(update=fields) for name, site in evaluation.sites.items()}
    return evaluation.model_copy(update={"sites": sites})


def _fixed_settings(plan: Plan) -> dict[str, int | float]:
    """Return what the cost of a run rests on, and which images train. A run cannot change them."""
    noise = accounting.probe_noise(plan)
    return ({"probe_noise": round(noise, 9)} if noise else {}) | {
        "privacy.epsilon": plan.privacy.epsilon or 0,
        "privacy.delta": plan.privacy.delta,
        "seed": plan.seed,
        "data.val_fraction": plan.data.val_fraction,
        "rounds": plan.rounds,
        "train.epochs": plan.train.epochs,
        "train.batch_size": plan.train.batch_size,
    }


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
