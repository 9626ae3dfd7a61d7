"""The server's side of one attempt at a secure sum: it relays, checks, and leaves out whoever drops out."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch
from flwr.app import Message
from flwr.serverapp import Grid

from fedwin.configs.schema import OR_PLAIN, RunConfig
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.protocol import H, Packet, StepReply
from fedwin.federation.secure.cohort import Cohort, agreed, context_of, offer_statement, threshold_of
from fedwin.federation.secure.identity import certified_key, verify
from fedwin.federation.secure.messages import Breach, Masking, Rules
from fedwin.federation.secure.participant import KEY_SHARE_BYTES, SEALED_BYTES, SEED_SHARE_BYTES
from fedwin.federation.secure.ring import Numbers
from fedwin.federation.secure.unmasking import unmask
from fedwin.store.run_folder import Roster
from fedwin.strategies.exchange import Exchange, SitesLost, send
from fedwin.words import counted

T = TypeVar("T")


class Repeated(UserError):
    """The sites have helped to unmask another sum of this round, and refuse a second."""


def run_threshold(config: RunConfig, sites: int) -> int:
    return threshold_of(config.sites_per_round or sites)


class Attempt:
    """`header` holds the run, the round and the plan. `images` is what each site said that it has."""

    def __init__(
        self,
        grid: Grid,
        exchange: Exchange,
        config: RunConfig,
        roster: Roster,
        images: Mapping[str, int],
        header: dict[str, Any],
        subject: Literal["round", "probes"] = "round",
    ) -> None:
        self.grid, self.exchange, self.config, self.roster = grid, exchange, config, roster
        self.images, self.header = images, header
        self.rules = Rules(
            attempt=secrets.token_hex(32),
            threshold=run_threshold(config, len(roster.certificates)),
            equal_shares=config.weighting == "equal",
            max_share=config.aggregation.max_share,
            subject=subject,
        )
        self.cohort = Cohort(
            context_of(header["run"], header["round"], header["plan"], self.rules), self.rules, {}
        )
        self.rejected: dict[str, str] = {}
        self.lost: set[str] = set()
        self._masking: list[str] = []  # the sites whose masks the others add

    def open(self, clients: Iterable[str]) -> dict[str, Masking]:
        """Agree on keys, and give what each remaining site needs in order to mask."""
        offered = self._ask(
            protocol.KEYS, dict.fromkeys(clients, Masking(rules=self.rules)), self._offer_problem
        )
        offers = {client: packet.header.offer for client, packet in offered.items() if packet.header.offer}
        self.cohort = Cohort(self.cohort.context, self.rules, offers)
        self.require(offers, "offered keys")
        certificates = {client: self.roster.certificates[client] for client in offers}
        listed = Masking(rules=self.rules, offers=[*offers.values()], certificates=certificates)
        shared = self._ask(
            protocol.SHARES,
            dict.fromkeys(offers, listed),
            lambda client, packet: _shares_problem(packet, protocol.SEALED, offers.keys() - {client}),
        )
        self.require(shared, "sent shares")
        if self.cohort.is_sparse and len(shared) < len(offers):  # no site masks without all its neighbours
            return self.open(shared)
        self._masking = sorted(shared)
        sealed = {client: _shares(packet, protocol.SEALED) for client, packet in shared.items()}
        return {
            holder: Masking(
                rules=self.rules,
                sealed={sender: sealed[sender][holder].hex() for sender in sealed if sender != holder},
            )
            for holder in sealed
        }

    def close(self, total: Numbers, summed: list[str], start: str) -> None:
        """Unmask the `total` of these sites, in place. One that drops out now stays in it."""
        statement, absent = self.cohort.confirmation(summed), set(self._masking) - set(summed)
        confirmed = self._ask(
            protocol.CONFIRM,
            dict.fromkeys(summed, Masking(rules=self.rules, summed=summed)),
            lambda client, packet: self._signature_problem(client, packet.header.signature or "", statement),
        )
        self.require(confirmed, "confirmed the sum")
        signatures = {client: confirmed[client].header.signature or "" for client in confirmed}
        enough = Masking(rules=self.rules, signatures=dict([*signatures.items()][: self.cohort.threshold]))
        revealed = self._ask(
            protocol.UNMASK,
            dict.fromkeys(confirmed, enough),
            lambda _, packet: (
                _shares_problem(packet, protocol.SEED_SHARES, summed)
                or _shares_problem(packet, protocol.KEY_SHARES, absent)
            ),
        )
        self.require(revealed, "revealed their shares")
        seeds, keys = (
            [_shares(packet, name) for packet in revealed.values()]
            for name in (protocol.SEED_SHARES, protocol.KEY_SHARES)
        )
        unmask(total, self.cohort, start, seeds, keys)

    def sort(
        self, replies: Iterable[Message], kind: type[H], check: Callable[[str, Packet[H]], str | None]
    ) -> dict[str, Packet[H]]:
        found = self.exchange.sort(replies, kind, check)
        self.rejected |= found.rejected
        self.lost |= found.lost | self._refused("masking")  # a node that reconnects has lost its secrets
        return found.accepted

    def require(self, remaining: Mapping[str, T], what: str) -> None:
        if len(remaining) >= (needed := self.cohort.threshold):
            return
        reasons = "".join(f"\n  - {client}: {reason}" for client, reason in sorted(self.rejected.items()))
        if needed == self.cohort.least > self.rules.threshold:
            strict = min(name for name, offer in self.cohort.offers.items() if offer.least == needed)
            reasons += f"\nThe policy of {strict} has min_summed_sites={needed}. "
            reasons += f"Ask that hospital to lower it, or {OR_PLAIN}."
        if self._refused("update_range"):
            reasons += f"\nTraining diverged: lower train.lr. If such large changes are meant, {OR_PLAIN}."
        enough = len(remaining) + len(self.lost) >= needed
        when = "For the probes" if self.rules.subject == "probes" else f"In round {self.header['round']}"
        raise (Repeated if self._refused("repeated_round") else SitesLost if enough else UserError)(
            f"{when}, {counted(len(remaining), 'site')} {what}, "
            f"and secure aggregation needs {needed}.{reasons}"
        )

    def _refused(self, rule: protocol.Rule) -> set[str]:
        return {client for client, reason in self.rejected.items() if reason.endswith(f"({rule})")}

    def _ask(
        self, kind: str, asked: dict[str, Masking], check: Callable[[str, Packet[StepReply]], str | None]
    ) -> dict[str, Packet[StepReply]]:
        self.exchange.open(self.grid)
        requests = [
            message
            for client, masking in asked.items()
            for message in self.exchange.ask(client, kind, None, {}, masking=masking, **self.header)
        ]
        return self.sort(send(self.grid, requests, self.config.deadline), StepReply, check)

    def _offer_problem(self, client: str, packet: Packet[StepReply]) -> str | None:
        """One bad offer would make every site refuse the list."""
        if (offer := packet.header.offer) is None or offer.name != client:
            return "it offered no keys of its own"
        if offer.images != self.images[client]:
            return (
                f"it claims {offer.images:,} training images, and began the run with {self.images[client]:,}"
            )
        try:
            agreed(secrets.token_bytes(32), (offer.mask_key, offer.seal_key))
        except Breach as error:
            return str(error)
        return self._signature_problem(client, offer.signature, offer_statement(self.cohort.context, offer))

    def _signature_problem(self, client: str, signature: str, statement: bytes) -> str | None:
        try:
            key = certified_key(
                client, self.roster.certificates.get(client, ""), self.roster.authority.encode()
            )
            verify(client, key, signature, statement)
        except Breach as error:
            return str(error)
        return None


def _shares(packet: Packet[StepReply], name: str) -> dict[str, bytes]:
    return {site: tensor.numpy().tobytes() for site, tensor in packet.terms.get(name, {}).items()}


def _shares_problem(packet: Packet[StepReply], name: str, sites: Iterable[str]) -> str | None:
    size = {protocol.SEALED: SEALED_BYTES, protocol.SEED_SHARES: SEED_SHARE_BYTES}.get(name, KEY_SHARE_BYTES)
    found = {site: (tensor.dtype, tensor.shape) for site, tensor in packet.terms.get(name, {}).items()}
    return None if found == dict.fromkeys(sites, (torch.uint8, (size,))) else f"its {name} are malformed"
