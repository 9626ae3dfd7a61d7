"""One request at one client, with what it takes to answer it."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from fedwin.clients.learner import Learner, open_learner, read_plan
from fedwin.clients.policy import Policy
from fedwin.clients.setup import Setup
from fedwin.clients.sources import Source, open_sources
from fedwin.clients.state import SiteState
from fedwin.clients.store import Store
from fedwin.federation.protocol import Packet, Request
from fedwin.methods import Batches
from fedwin.models.running import batches_of
from fedwin.seeding import derive_seed


class Job:
    def __init__(self, packet: Packet[Request], setup: Setup, store: Store, policy: Policy) -> None:
        self.request, self.weights, self.banks = packet.header, packet.weights, packet.statistics
        self.setup = replace(setup, min_images=policy.min_images)
        self.store, self.policy = store, policy
        self.plan = read_plan(self.request.plan, self.setup)

    @cached_property
    def sources(self) -> list[Source]:
        return open_sources(self.setup, self.plan, self.request.run)

    @cached_property
    def learner(self) -> Learner:
        return open_learner(self.request.plan, self.setup, len(self.sources))

    def batches(self, source: Source, rows: np.ndarray) -> Batches:
        return lambda: batches_of(source.images, rows, self.learner.device)

    def sample(self, source: Source) -> np.ndarray:
        """The training images that calibration and summaries read: the same ones in every round."""
        count = max(self.plan.train.summary_images, self.setup.min_images)
        rng = np.random.default_rng(derive_seed(self.plan.seed, source.name, "summary"))
        return rng.permutation(source.train)[:count]

    def load_site(self) -> None:
        """Load the server's weights with the site's state of its last accepted round, or a new state."""
        learner, request = self.learner, self.request
        if request.state_round is not None:
            own = SiteState.load(self.store, request.run, request.state_round).tensors if learner.kept else {}
            learner.load(self.weights, own)
            return
        learner.load(self.weights)
        for domain, source in enumerate(self.sources):
            if len(source.train):
                learner.turn_to(domain)
                learner.method.prepare_site(learner.model, self.batches(source, self.sample(source)))
