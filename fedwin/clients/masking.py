"""Secure aggregation at the gate: it answers the protocol's steps, and masks what would leave.

An attempt's secrets live in `Context.state`, which is memory. A node that restarts drops out of that attempt.
What the site has agreed to is in its secure-sum record, which is on disk and outlasts any restart.
"""

import functools
import json
import logging
from dataclasses import replace
from typing import Any

from flwr.app import ConfigRecord, RecordDict
from torch import Tensor

from fedwin.clients.client import Client, Refusal
from fedwin.clients.dp import Privacy
from fedwin.clients.folder import SecureSumRecord
from fedwin.configs.plan import Shares
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.bank import ROW, Bank, is_summed, moments, moments_shape
from fedwin.federation.protocol import MaskedUpdate, Packet, StepReply, Update
from fedwin.federation.secure.cohort import AUTHORITY, context_of
from fedwin.federation.secure.layout import Layout, OutOfRange, as_tensor, as_tensors, start_digest
from fedwin.federation.secure.masks import Participant
from fedwin.federation.secure.messages import Breach, Masking, TooFew
from fedwin.federation.tensors import Tensors
from fedwin.probes.model import layout_of

logger = logging.getLogger(__name__)

SECRETS = "secure aggregation"
MOST_EPISODES = 4  # a run needs two, and one more if it resumes with other sites to weigh the probes


class SecureSum:
    """The outermost protection, in a run with secure aggregation. No tensor leaves unmasked."""

    def __init__(self, client: Client, inner: Privacy, memory: RecordDict) -> None:
        self.client, self.inner, self.memory = client, inner, memory
        self.kind, self.request, self.store = client.kind, client.request, client.store

    def admit(self) -> None:
        work = protocol.TRAIN if self.request.round else protocol.CALIBRATE
        if self.request.masking:
            fits = self.kind in (*protocol.STEPS, protocol.SUMS if self.client.masks_probes else work)
        else:
            fits = self.kind not in (*protocol.STEPS, protocol.TRAIN)
        if not fits:
            raise Refusal("masking", f"the request {self.kind} does not fit privacy.secure_aggregation=True.")

    def answer(self) -> Packet[Any]:
        if self.request.masking is None:
            if self.kind == protocol.EPISODE:
                self._count_episode()
            return Packet(self.inner.answer().header)
        try:
            site, reply = self._take_step(self.request.masking)
        except TooFew as error:
            raise Refusal("min_summed_sites", f"{error}.") from error
        except Breach as error:
            raise Refusal("masking", f"{error}.") from error
        except OutOfRange as error:
            raise Refusal("update_range", f"{error}. Training has diverged: lower train.lr.") from error
        if site.next_step != "done":
            self.memory[SECRETS] = ConfigRecord({"json": site.model_dump_json()})
        return reply

    def _count_episode(self) -> None:
        """Refuse a run's fifth episode: the answers to many invented totals would bare the site's sums."""
        request, record = self.request, self.store.load(SecureSumRecord, self.request.run)
        asked = json.dumps([request.plan, request.summed, request.shares])
        question = start_digest(asked, {}, {}, self.client.sent_banks, {})
        if question in record.episodes:
            return
        if len(record.episodes) >= MOST_EPISODES:
            raise Refusal("episodes", f"the site has answered {MOST_EPISODES} other episodes in this run.")
        self.store.save(replace(record, episodes=[*record.episodes, question]), request.run)

    def _take_step(self, masking: Masking) -> tuple[Participant, Packet[Any]]:
        """Return the site's secrets after this step of the attempt, and its reply."""
        held = self.memory.pop(SECRETS, None)  # whatever goes wrong from here on ends the attempt
        request = self.request
        context = context_of(request.run, request.round, request.plan, masking.rules)
        if self.kind == protocol.KEYS:
            site = self._join(masking, context)
            return site, Packet(StepReply(nonce=request.nonce, offer=site.offer))
        kept = Participant.model_validate_json(str(held["json"])) if held else None
        if kept is None or kept.context != context:
            raise Breach("this site has no keys for the attempt, as after a restart")
        steps = {protocol.SHARES: self._share, protocol.CONFIRM: self._confirm, protocol.UNMASK: self._reveal}
        return kept, steps.get(self.kind, self._mask)(masking, kept)

    def _join(self, masking: Masking, context: str) -> Participant:
        client, policy, rules = self.client, self.client.policy, masking.rules
        if len(client.sources) > 1 or client.plan.method.bank != "pooled":
            raise Breach("only one site's terms, with bank=pooled, can be masked")
        if client.plan.shares != Shares(rules.equal_shares, rules.max_share):
            raise Breach("the sum's shares are not those of the settings")
        record = self.store.load(SecureSumRecord, self.request.run)
        if rules.threshold < record.threshold:  # a server must not lower it by saying that sites have gone
            raise TooFew(f"the run's threshold is {record.threshold}, not {rules.threshold}")
        if rules.threshold > record.threshold:
            self.store.save(replace(record, threshold=rules.threshold), self.request.run)
        has_statistics = client.masks_probes or (bool(client.learner.widths) and self.inner.allows_summaries)
        return Participant.join(
            context,
            rules,
            self.store.signing_key(),
            name=client.setup.name,
            images=self.inner.stated_images(),
            summary=has_statistics and policy.summaries and client.train_images >= policy.min_images,
            least=policy.min_summed_sites,
        )

    def _share(self, masking: Masking, site: Participant) -> Packet[Any]:
        """Send sealed shares as a term. The audit log records whose they are, and not their values."""
        sealed = site.share(masking.offers, masking.certificates, self.store.kit_file(AUTHORITY))
        return Packet(StepReply(nonce=self.request.nonce), terms={protocol.SEALED: _tensors(sealed)})

    def _confirm(self, masking: Masking, site: Participant) -> Packet[Any]:
        signature = site.confirm(masking.summed, self.store.signing_key())
        self._require_one_sum(site, record=False)
        if not self.client.setup.simulated and (text := site.cohort.pair_notice(site.summed)):
            _tell_once(self.request.run, text)
        return Packet(StepReply(nonce=self.request.nonce, signature=signature, summed=site.summed))

    def _reveal(self, masking: Masking, site: Participant) -> Packet[Any]:
        seeds, keys = site.reveal(masking.signatures, self.store.kit_file(AUTHORITY))
        self._require_one_sum(site, record=True)
        shares = {protocol.SEED_SHARES: seeds, protocol.KEY_SHARES: keys}
        terms = {name: _tensors(part) for name, part in shares.items() if part}
        return Packet(StepReply(nonce=self.request.nonce), terms=terms)

    def _require_one_sum(self, site: Participant, *, record: bool) -> None:
        """Refuse a sum unlike the first: training repeats exactly, so their difference could bare a term."""
        run, probes = self.request.run, self.client.masks_probes
        subject = "the probes" if probes else str(self.request.round)
        kept = self.store.load(SecureSumRecord, run)
        if not site.recipe.startswith(kept.sums.get(subject, "")):  # release 0.1.0 kept only its first half
            what = subject if probes else f"round {subject}"
            raise Refusal("repeated_round", f"there is a sum of {what} already, of other sites or inputs.")
        if record:
            self.store.save(replace(kept, sums=kept.sums | {subject: site.recipe}), run)

    def _mask(self, masking: Masking, site: Participant) -> Packet[Any]:
        """Do the work that is summed, and mask its result."""
        client = self.client
        site.receive({peer: bytes.fromhex(content) for peer, content in masking.sealed.items()})
        # With inputs for this site alone, a server could silence all sites but one.
        if client.sent_banks and not is_summed(client.sent_banks):
            raise Breach("the bank is not the sum that every site gets")
        if self.request.state_round != masking.states.get(client.setup.name):
            raise Breach("the site is to start from another state than the other sites are told")
        reply = self.inner.answer()
        if not client.masks_probes:
            return self._masked_round(masking, site, reply)
        numbers = Layout.of_sums(layout_of(client.plan).size).encode({}, {}, _statistic(site, reply), 1)
        start = start_digest(self.kind, {}, {}, {}, {})  # the sums rest only on the settings, bound already
        site.mask(numbers, start)
        return Packet(MaskedUpdate(**dict(reply.header), start=start, counters={}), *as_tensors(numbers))

    def _masked_round(self, masking: Masking, site: Participant, reply: Packet[Update]) -> Packet[Any]:
        client, learner, trained = self.client, self.client.learner, self.kind == protocol.TRAIN
        if changed := sorted(reply.weights.keys() - learner.roles.shared):
            raise UserError(
                f"Training changed {changed[0]}, which takes no gradient. Secure aggregation sums no frozen "
                "parameter: make it a buffer, or have the server set privacy.secure_aggregation=false."
            )
        shape = moments_shape(learner.model, client.plan.method, self.request.round)
        shared = {name: client.weights[name] for name in learner.roles.shared if trained}
        layout = Layout.of(learner.model, shared, client.terms if trained else {}, shape)
        summary = _statistic(site, reply)
        added = None if summary is None else moments(summary)[: shape[0]]
        numbers = layout.encode(reply.weights, reply.terms, added, site.cohort.fraction([site.name]))
        start = start_digest(self.kind, masking.states, client.weights, client.sent_banks, client.terms)
        site.mask(numbers, start)
        self._keep_rows(site.name, None if added is None else added[:ROW])
        counters = {name: int(reply.weights[name]) for name in layout.counters}
        header = MaskedUpdate(**dict(reply.header), start=start, counters=counters)
        return Packet(header, *as_tensors(numbers))

    def _keep_rows(self, site: str, row: Tensor | None) -> None:
        """Store any row that the site adds to the bank, to take it out of the sum that comes back.

        A round may keep the bank that it was sent, so its file holds the site's row of that one too.
        """
        request, sent = self.request, self.client.sent_banks
        rows = {} if row is None else {request.round: row.clone()}
        if site in sent and (earlier := Bank(sent, "pooled").summed_in) is not None:
            rows = {earlier: self.store.bank_row(request.run, earlier)} | rows
        if rows:
            self.store.save_bank_rows(request.run, request.round, rows, request.keep)


def _statistic(site: Participant, reply: Packet[Update]) -> Tensor | None:
    """Return what the site adds besides weights, if it is among those that do."""
    if not site.cohort.summarising([site.name]):
        return None
    if not reply.statistics:
        raise Breach("the site offered a summary, and now has none that may leave")
    return reply.statistics[site.name]


@functools.lru_cache(maxsize=256)
def _tell_once(run: str, text: str) -> None:
    """Warn on the node's console, unless it has said this of the run already."""
    logger.warning(f"In run {run}: {text}")


def _tensors(shares: dict[str, bytes]) -> Tensors:
    return {name: as_tensor(share) for name, share in shares.items()}
