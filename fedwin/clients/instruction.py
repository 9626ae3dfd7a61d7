"""One request at one client, with what it takes to answer it."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from fedwin.clients.learner import Learner, open_learner, read_plan
from fedwin.clients.own_row import own_banks
from fedwin.clients.own_weights import own_weights
from fedwin.clients.policy import Policy
from fedwin.clients.setup import Setup
from fedwin.clients.sources import Opener, Source, open_sources
from fedwin.clients.state import SiteState, with_frozen
from fedwin.clients.store import Store
from fedwin.federation.protocol import Packet, Request
from fedwin.federation.tensors import Tensors
from fedwin.methods import Batches
from fedwin.models.running import batches_of
from fedwin.seeding import derive_seed


class Instruction:
    def __init__(
        self,
        packet: Packet[Request],
        setup: Setup,
        store: Store,
        policy: Policy,
        opener: Opener = open_sources,
    ) -> None:
        self.request, self.sent_banks, self.terms = packet.header, packet.statistics, packet.terms
        self.sent_weights, self._opener = packet.weights, opener
        self.setup = replace(setup, min_images=policy.min_images)
        self.store, self.policy = store, policy
        self.plan = read_plan(self.request.plan, self.setup)

    @property
    def masks_probes(self) -> bool:
        """Whether the request is part of the secure sum of the probes' sums."""
        return self.request.masking is not None and self.request.masking.rules.subject == "probes"

    @cached_property
    def sources(self) -> list[Source]:
        return self._opener(self.setup, self.plan, self.request.run)

    @cached_property
    def learner(self) -> Learner:
        weights = own_weights(self.plan.model, self.policy)
        return open_learner(self.request.plan, self.setup, len(self.sources), weights)

    @cached_property
    def weights(self) -> Tensors:
        """The server's, frozen ones included."""
        frozen = set() if self.request.unseen else self.learner.roles.frozen
        return with_frozen(self.store, self.request.run, self.sent_weights, frozen)

    @cached_property
    def banks(self) -> Tensors:
        return own_banks(self.store, self.request.run, self.setup.name, self.sent_banks)

    @cached_property
    def state(self) -> SiteState:
        """Of the site's last accepted round."""
        return SiteState.load(self.store, self.request.run, self.request.state_round or 0)

    def batches(self, source: Source, rows: np.ndarray) -> Batches:
        return lambda: batches_of(source.on(self.learner.device, source.images), rows, self.learner.device)

    def sample(self, source: Source) -> np.ndarray:
        """The training images that calibration and summaries read: the same ones in every round."""
        count = max(self.plan.train.summary_images, self.setup.min_images)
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
