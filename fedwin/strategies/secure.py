"""The server's side of a secure sum: it relays, checks, leaves out whoever drops out, and unmasks."""

import logging
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from flwr.app import Message

from fedwin.configs.schema import OR_PLAIN, RunConfig
from fedwin.errors import UserError, raise_problems
from fedwin.federation import protocol
from fedwin.federation.aggregators import Combination
from fedwin.federation.bank import SummedRows
from fedwin.federation.protocol import H, MaskedUpdate, Packet, StepReply
from fedwin.federation.secure.cohort import (
    Cohort,
    agreed,
    certified_key,
    context_of,
    offer_statement,
    threshold_of,
    verify,
)
from fedwin.federation.secure.layout import LONG_BYTES, Layout, Numbers, as_numbers
from fedwin.federation.secure.masks import KEY_SHARE_BYTES, SEALED_BYTES, SEED_SHARE_BYTES, unmask
from fedwin.federation.secure.messages import FEWEST_SITES, MOST_SITES, Breach, Masking, Rules, TooFew
from fedwin.methods import Method
from fedwin.strategies.checks import check_mean_update
from fedwin.strategies.collector import Collector, PlainCollector, Work
from fedwin.strategies.exchange import Check, Rejection, Replies
from fedwin.words import counted

logger = logging.getLogger(__name__)


class Repeated(Breach):
    """The sites have helped to unmask another sum of this work, and refuse a second."""


def collector_of(config: RunConfig) -> type[Collector]:
    """The collector of a run. Nothing else in the server asks whether its sums are secure."""
    return SecureCollector if config.sums_securely else PlainCollector


class SecureCollector(Collector):
    """The server learns only the sum of the sites' updates. `federation.secure` explains the steps."""

    notice = "Under secure aggregation, the server gets the sites' results only as a sum."
    sums_once = True
    statistic_bytes = LONG_BYTES

    @classmethod
    def check(cls, config: RunConfig, method: Method, sites: int) -> None:
        super().check(config, method, sites)
        problems = [f"{obstacle}, or {OR_PLAIN}" for obstacle in _obstacles(config, method, sites)]
        raise_problems("Secure aggregation cannot serve this run", problems)

    @classmethod
    def fewest_sites(cls, config: RunConfig, sites: int) -> int:
        return threshold_of(config.sites_per_round or sites)

    def requests(self, work: Work) -> list[Message]:
        """Agree on keys, and ask for the masked work. It raises `TooFew` if too few offer probes' sums."""
        shared = {name: work.start[name] for name in work.shared}
        self.work, self.layout = work, Layout.of(work.server.model, shared, work.terms, work.total_shape)
        self.rejected: dict[str, Rejection] = {}
        return self._attempt(work.asked)

    def gather(self, replies: Iterable[Message]) -> Replies[MaskedUpdate]:
        found = self.exchange.sort(replies, MaskedUpdate, self._update_problem)
        starts = Counter(update.header.start for update in found.accepted.values())
        odd = [
            name for name, each in found.accepted.items() if each.header.start != starts.most_common()[0][0]
        ]
        found = found.without(
            dict.fromkeys(odd, "it started from other weights, banks or states than the rest")
        )
        updates = self._enough(found, "sent masked terms")
        if cause := self.cohort.exposure(updates):
            logger.warning(f"The sum is begun again with the sites that are left, as {cause}.")
            return self.gather(self.exchange.send(self._attempt(updates)))
        return Replies(updates, dict(self.rejected))

    def combine(self, updates: dict[str, Packet[MaskedUpdate]], shares: dict[str, float]) -> Combination:
        work, clients = self.work, sorted(updates)
        summarising = self.cohort.summarising(clients)
        try:
            weights, terms, total = self.layout.decode(self._unmasked(updates), self.cohort.fraction(clients))
            for name, like in self.layout.counters.items():
                weights[name] = torch.full_like(
                    like, max(each.header.counters[name] for each in updates.values())
                )
            check_mean_update(weights, work.start, work.server)
            if problem := work.total_problem(total, summarising):
                raise Breach(problem)
        except Breach as error:
            raise Breach(f"{error}, and secure aggregation hides which site is at fault") from error
        except UserError as error:
            if not Replies({}, self.rejected).due_to("repeated_round"):
                raise
            raise Repeated(
                "it was summed before, with other sites or inputs, and a second sum would bare the difference"
            ) from error
        summaries = SummedRows(total, summarising, work.server.number).tensors() if summarising else {}
        return Combination(weights=weights, terms=terms, summaries=summaries, shares=shares, clients=clients)

    def _attempt(self, clients: Iterable[str]) -> list[Message]:
        """Have these sites agree on fresh keys, and give the requests for their masked work."""
        work, server = self.work, self.work.server
        rules = Rules(
            attempt=secrets.token_hex(32),
            threshold=self.fewest_sites(server.config, len(self.roster.certificates)),
            equal_shares=server.config.weighting == "equal",
            max_share=server.config.aggregation.max_share,
            subject="probes" if work.kind == protocol.SUMS else "round",
        )
        context = context_of(self.exchange.run, server.number, self.exchange.plan, rules)
        self.cohort = Cohort(context, rules, {})
        self._sealed = self._share_keys(clients)
        if rules.subject == "probes" and not self.cohort.summarising(self.cohort.offers):
            # No site need compute, or pay for, sums that cannot leave.
            Replies({}, self.rejected).note_rejected("Summing for the probes", server)
            raise TooFew("too few sites offer sums to hide each other's")
        asked = {}
        for holder in self._sealed:
            sealed = {sender: sent[holder].hex() for sender, sent in self._sealed.items() if sender != holder}
            masking = Masking(rules=rules, sealed=sealed, states=work.states)
            # Masks cancel only if all sites get the same inputs.
            asked[holder] = work.asked[holder] | {"masking": masking, "statistics": work.bank_sum}
        return self.exchange.requests(work.kind, server.number, asked)

    def _share_keys(self, clients: Iterable[str]) -> dict[str, dict[str, bytes]]:
        """The steps `keys` and `shares`. They give the sealed shares, by sender and then by holder."""
        offered = self._step(protocol.KEYS, clients, self._offer_problem)
        offers = {client: each.header.offer for client, each in offered.accepted.items() if each.header.offer}
        self.cohort = Cohort(self.cohort.context, self.cohort.rules, offers)
        self._enough(offered, "offered keys")
        sent = self._step(
            protocol.SHARES,
            offers,
            lambda client, reply: _shares_problem(reply, protocol.SEALED, offers.keys() - {client}),
            offers=[*offers.values()],
            certificates={client: self.roster.certificates[client] for client in offers},
        )
        shared = self._enough(sent, "sent shares")
        if self.cohort.is_sparse and len(shared) < len(offers):  # no site masks without all its neighbours
            return self._share_keys(shared)
        return {client: _shares(reply, protocol.SEALED) for client, reply in shared.items()}

    def _unmasked(self, updates: dict[str, Packet[MaskedUpdate]]) -> Numbers:
        """The steps `confirm` and `unmask`. A site that drops out now stays in the total that they give."""
        summed, absent = sorted(updates), self._sealed.keys() - updates.keys()
        statement = self.cohort.confirmation(summed)

        def signature_problem(client: str, reply: Packet[StepReply]) -> str | None:
            return self._signature_problem(client, reply.header.signature or "", statement)

        def shares_problem(client: str, reply: Packet[StepReply]) -> str | None:
            seeds = _shares_problem(reply, protocol.SEED_SHARES, summed)
            return seeds or _shares_problem(reply, protocol.KEY_SHARES, absent)

        replies = self._step(protocol.CONFIRM, summed, signature_problem, summed=summed)
        confirmed = self._enough(replies, "confirmed the sum")
        signatures = {
            name: confirmed[name].header.signature for name in [*confirmed][: self.cohort.threshold]
        }
        replies = self._step(protocol.UNMASK, confirmed, shares_problem, signatures=signatures)
        revealed = self._enough(replies, "revealed their shares").values()

        total, *others = (as_numbers(update.weights, update.statistics) for update in updates.values())
        total.short = total.short.copy()  # the reply's own stays as it came
        for numbers in others:
            total.add(numbers)
        seeds = [_shares(reply, protocol.SEED_SHARES) for reply in revealed]
        keys = [_shares(reply, protocol.KEY_SHARES) for reply in revealed]
        unmask(total, self.cohort, updates[summed[0]].header.start, seeds, keys)
        if notice := self.cohort.pair_notice(summed):
            self.work.server.note(notice)
        return total

    def _step(
        self, kind: str, clients: Iterable[str], check: Check[StepReply], **fields: Any
    ) -> Replies[StepReply]:
        """Send these clients a `Masking` with these `fields`."""
        asked = dict.fromkeys(clients, {"masking": Masking(rules=self.cohort.rules, **fields)})  # noqa: RUF024
        return self.exchange.ask(kind, self.work.server.number, asked, StepReply, check)

    def _enough(self, replies: Replies[H], what: str) -> dict[str, Packet[H]]:
        """The accepted replies of a step, if they reach the threshold. The other sites have dropped out."""
        self.rejected |= replies.rejected
        cohort, left = self.cohort, Replies(replies.accepted, self.rejected)
        count, needed, advice = len(left.accepted), cohort.threshold, ""
        if count >= needed:
            return left.accepted
        if needed == cohort.least > cohort.rules.threshold:
            strict = min(name for name, offer in cohort.offers.items() if offer.least == needed)
            advice += f"\nThe policy of {strict} has min_summed_sites={needed}. "
            advice += f"Ask that hospital to lower it, or {OR_PLAIN}."
        if left.due_to("update_range"):
            advice += f"\nTraining diverged: lower train.lr. If such large changes are meant, {OR_PLAIN}."
        when = "For the probes" if cohort.rules.subject == "probes" else f"In round {self.work.server.number}"
        heading = f"{when}, {counted(count, 'site')} {what}, and secure aggregation needs {needed}."
        raise left.shortfall(needed - count, heading, advice)

    def _update_problem(self, client: str, update: Packet[MaskedUpdate]) -> str | None:
        has_counters = update.header.counters.keys() == self.layout.counters.keys()
        fits = has_counters and not update.terms and self.layout.fits(update.weights, update.statistics)
        return None if fits else "its masked numbers do not fit the model"

    def _offer_problem(self, client: str, reply: Packet[StepReply]) -> str | None:
        """What is wrong with a site's offer. One bad offer would make every site refuse the list."""
        offer, images = reply.header.offer, self.work.server.images[client]
        if offer is None or offer.name != client:
            return "it offered no keys of its own"
        if offer.images != images:
            return f"it claims {offer.images:,} training images, and began the run with {images:,}"
        try:
            agreed(secrets.token_bytes(32), (offer.mask_key, offer.seal_key))
        except Breach as error:
            return str(error)
        return self._signature_problem(client, offer.signature, offer_statement(self.cohort.context, offer))

    def _signature_problem(self, client: str, signature: str, statement: bytes) -> str | None:
        certificate, authority = self.roster.certificates.get(client, ""), self.roster.authority.encode()
        try:
            verify(client, certified_key(client, certificate, authority), signature, statement)
        except Breach as error:
            return str(error)
        return None


def _shares(packet: Packet[StepReply], name: str) -> dict[str, bytes]:
    return {site: tensor.numpy().tobytes() for site, tensor in packet.terms.get(name, {}).items()}


def _shares_problem(packet: Packet[StepReply], name: str, sites: Iterable[str]) -> str | None:
    size = {protocol.SEALED: SEALED_BYTES, protocol.SEED_SHARES: SEED_SHARE_BYTES}.get(name, KEY_SHARE_BYTES)
    found = {site: (tensor.dtype, tensor.shape) for site, tensor in packet.terms.get(name, {}).items()}
    return None if found == dict.fromkeys(sites, (torch.uint8, (size,))) else f"its {name} are malformed"


def _obstacles(config: RunConfig, method: Method, sites: int) -> Iterator[str]:
    if config.pooled:
        yield "pooled=true trains in one place, which leaves nothing to sum; use pooled=false"
    elif sites < FEWEST_SITES:
        yield "one training site leaves nothing to sum; let a second train (see held_out and data.sites)"
    elif (config.sites_per_round or sites) < FEWEST_SITES:
        yield f"sites_per_round={config.sites_per_round} leaves nothing to sum; draw more"
    elif sites > MOST_SITES:
        yield f"it sums at most {MOST_SITES:,} sites, and the run has {sites:,}; choose fewer with data.sites"
    if config.method.bank == "per_site":
        yield "method.bank=per_site hands out each site's own row; use method.bank=pooled"
    if type(method).weigh is not Method.weigh:
        yield (
            f"method={config.method._target_ or config.method.name} sets each site's share from that site's "
            "own results, and a server that sets shares could give one site all; use method=fedavg or fedwin"
        )
