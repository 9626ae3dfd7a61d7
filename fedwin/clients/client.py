"""A hospital while it answers one request: the message, its own files and images, and its model."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedwin.clients.folder import Ledger, SiteFolder, SiteState
from fedwin.clients.learner import Learner
from fedwin.clients.policy import Policy
from fedwin.clients.setup import Setup
from fedwin.clients.sources import Source, latest
from fedwin.configs.plan import Plan
from fedwin.data.bags import Bags
from fedwin.errors import UserError
from fedwin.federation.bank import SUM, Bank, is_summed, others_bank
from fedwin.federation.protocol import Packet, ProtocolError, Request, Rule
from fedwin.federation.tensors import Tensors
from fedwin.methods import Batches
from fedwin.models.running import bag_batches, batches_of, pick_device
from fedwin.seeding import derive_seed
from fedwin.tasks.attention import Attention


class Refusal(UserError):
    """The server learns `rule`. The text stays in the site's log."""

    def __init__(self, rule: Rule, text: str) -> None:
        super().__init__(f"Refused ({rule}): {text}")
        self.rule = rule


class Client:
    """All but the plan is opened on first use, so a refused request builds no model."""

    def __init__(
        self,
        kind: str,
        packet: Packet[Request],
        setup: Setup,
        store: SiteFolder,
        policy: Policy,
        opener: Callable[["Client"], list[Source]],
    ) -> None:
        self.kind, self.request = kind, packet.header
        self.sent_weights, self.sent_banks, self.terms = packet.weights, packet.statistics, packet.terms
        self.setup, self.store, self.policy, self._opener = setup, store, policy, opener
        self.role = "unseen" if self.request.unseen else "train"
        self._settings = self.request.plan, setup.targets  # all that the plan is made from
        self.plan = latest("plan", self._settings, self._read_plan)

    def _read_plan(self) -> Plan:
        try:
            values = json.loads(self.request.plan)
        except ValueError as error:
            raise ProtocolError("the server's settings are not JSON") from error
        return Plan.from_dict(values, "the server", self.setup.targets)

    @property
    def masks_probes(self) -> bool:
        """Whether the request is part of the secure sum of the probes' sums."""
        return self.request.masking is not None and self.request.masking.rules.subject == "probes"

    @cached_property
    def ledger(self) -> Ledger:
        return self.store.load(Ledger)

    @cached_property
    def sources(self) -> list[Source]:
        """The client's sites: one, unless it trains on several pooled."""
        return self._opener(self)

    @property
    def train_images(self) -> int:
        return sum(len(source.train) for source in self.sources)

    @cached_property
    def learner(self) -> Learner:
        """The model with its task and method, which the sites of one worker use in turn."""
        weights, domains = self.policy.find_weights(self.plan.model), len(self.sources)
        plan = self.plan
        if weights:  # this site's copy of the frozen ones
            plan = replace(plan, model=replace(plan.model, pretrained=weights))
        key = self._settings, weights, domains, self.setup.device
        return latest("learner", key, lambda: Learner(plan, domains, pick_device(self.setup.device)))

    @cached_property
    def weights(self) -> Tensors:
        """The server's weights, with the frozen ones that it sends only once."""
        frozen = set() if self.request.unseen else self.learner.roles.frozen
        return self.store.with_frozen(self.request.run, self.sent_weights, frozen)

    @cached_property
    def banks(self) -> Tensors:
        """The banks that the server sent, by site. A secure sum becomes the pool of the other sites."""
        sent, site = self.sent_banks, self.setup.name
        if not is_summed(sent):
            return sent
        bank = Bank(sent, "pooled")
        if site not in bank.sites:
            return bank.sent_to([site])
        row = self.store.bank_row(self.request.run, bank.summed_in or 0)
        return {site: others_bank(sent[SUM], row, len(bank.sites))}

    @cached_property
    def state(self) -> SiteState:
        """The site's state after its last accepted round."""
        return self.store.state(self.request.run, self.request.state_round or 0)

    def batches(self, source: Source, rows: np.ndarray) -> Batches:
        if isinstance(bags := source.images, Bags):
            return lambda: bag_batches(bags[rows], self.learner.device, Attention.of(self.plan).pooled)
        return lambda: batches_of(source.on(self.learner.device, source.images), rows, self.learner.device)

    def sample(self, source: Source) -> np.ndarray:
        """Return the training images that calibration and summaries read: the same in every round."""
        count = max(self.plan.train.summary_images, self.policy.min_images)
        rng = np.random.default_rng(derive_seed(self.plan.seed, source.name, "summary"))
        return rng.permutation(source.train)[:count]

    def load_site(self) -> None:
        """Load the server's weights with the site's state of its last accepted round, or a new state."""
        learner, request = self.learner, self.request
        if request.state_round is not None:
            learner.load(self.weights, self.state.tensors if learner.roles.local else {})
            return
        learner.load(self.weights)
        for domain, source in enumerate(self.sources):
            if len(source.train):
                learner.turn_to(domain)
                learner.method.prepare_site(learner.model, self.batches(source, self.sample(source)))
