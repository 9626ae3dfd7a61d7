"""The gate's part in a private run: pay for what depends on training images, or withhold it.

A reply is written to its file first. One write of `privacy.json` then pays for it and records the file's
digest. A file that the record does not name was never sent, and counts for nothing.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import safetensors.torch

from fedwin.clients.admission import Refusal
from fedwin.clients.instruction import Instruction
from fedwin.clients.ledger import Ledger
from fedwin.clients.private.budget import BUDGET, Account, Budget, is_private, new_account
from fedwin.clients.private.gradients import trainable
from fedwin.clients.private.randomness import normal
from fedwin.errors import UserError
from fedwin.federation import protocol, tensors
from fedwin.federation.accounting import count_noise
from fedwin.federation.protocol import DataReport, Evaluation, Packet, Update
from fedwin.federation.tensors import Tensors
from fedwin.words import counted

FORMAT = 1
Handler = Callable[[], Packet[Any]]


def open_account(kind: str, ins: Instruction, ledger: Ledger) -> None:
    """Give a private run its account, if it has none yet. That pays for the counts."""
    run, budget = ins.request.run, Budget.load(ins.store)
    if run in budget.runs:
        return
    if kind != protocol.DESCRIBE and run not in ledger.roles:
        raise Refusal("privacy_record", f"{BUDGET} has no account of this run. Put back its latest copy.")
    if (account := budget.account_for(run, ins.plan, ins.sources)) is None:
        noise = count_noise(ins.plan.privacy.epsilon or 0)
        exact = {source.name: len(source.train_units(source.unit)) for source in ins.sources}
        counts = {name: max(round(count + noise * normal(()).item()), 1) for name, count in exact.items()}
        account = new_account(ins.plan, ins.sources, counts)
    budget.commit(ins.store, run, ins.plan, account)


def account_of(ins: Instruction) -> Account:
    """That of the request's run."""
    return Budget.load(ins.store).runs[ins.request.run]


def private_reply(kind: str, ins: Instruction, handler: Handler) -> Packet[Any]:
    """`handler()`, which in a private run is paid for, on disk, before this returns."""
    if not is_private(ins) or kind == protocol.BACKBONE:
        return handler()
    account, bare = account_of(ins), Update(nonce=ins.request.nonce)
    if kind == protocol.DESCRIBE:
        return _with_noisy_counts(handler(), account)
    try:
        if ins.plan.has_network:
            ins.learner.step  # noqa: B018  (making it checks that the method and the model comply)
    except UserError as error:
        raise Refusal("settings", str(error)) from error
    if kind == protocol.TRAIN:
        return Packet(bare, _trained(ins, handler, account))
    if kind == protocol.SUMS:
        return Packet(bare, statistics=_summed(ins, handler, account))
    header = handler().header
    if not isinstance(header, Evaluation):  # which rests on validation images alone
        return Packet(bare)
    sites = {name: site.model_copy(update={"spent": account.spent()}) for name, site in header.sites.items()}
    return Packet(header.model_copy(update={"sites": sites}))


def released_sums(ins: Instruction) -> Tensors:
    """The noisy sums that this run was sent, by site."""
    return _kept(ins, account_of(ins), _sums_name(ins), {"basis": _basis(ins, {})}, "the probes' sums")


def _with_noisy_counts(reply: Packet[DataReport], account: Account) -> Packet[DataReport]:
    sites = {
        name: facts.model_copy(update={"train_images": account.images[name], "unit": account.units[name]})
        for name, facts in reply.header.sites.items()
    }
    return Packet(reply.header.model_copy(update={"sites": sites}))


def _summed(ins: Instruction, handler: Handler, account: Account) -> Tensors:
    """The probes' one release. Whoever asks again gets the same."""
    if not account.probes:
        if not (sums := handler().statistics):
            return {}
        _pay(ins, replace(account, probes=True), _sums_name(ins), {"basis": _basis(ins, {})}, sums)
    return released_sums(ins) if ins.policy.summaries else {}


def _trained(ins: Instruction, handler: Handler, account: Account) -> Tensors:
    """A round is trained once. Held again, it gets the same weights, which tell nothing new."""
    number, roles = ins.request.round, ins.learner.roles
    name = f"private/{ins.request.run}/round-{number % 2}.safetensors"  # a resume goes back one at most
    start = {key: tensor for key, tensor in ins.weights.items() if key in roles.shared}
    asked = {
        "question": json.dumps([number, _hash(safetensors.torch.save(start))]),
        "basis": _basis(ins, {key: tensor for key, tensor in ins.weights.items() if key not in start}),
    }
    if number <= account.last_round:
        return _kept(ins, account, name, asked, f"round {number}")
    if account.rounds >= ins.plan.rounds:
        raise Refusal("already_paid", f"the run has spent its budget on {counted(account.rounds, 'round')}.")
    trained = handler().weights
    learnt = {id(parameter) for parameter in trainable(ins.learner.model).values()}
    names = (k for k, p in ins.learner.model.named_parameters(remove_duplicate=False) if id(p) in learnt)
    weights = start | {key: trained[key] for key in names}  # a buffer goes back as it came
    _pay(ins, replace(account, rounds=account.rounds + 1, last_round=number), name, asked, weights)
    return weights


def _pay(ins: Instruction, account: Account, name: str, asked: dict[str, str], reply: Tensors) -> None:
    """Keep the reply to what was `asked` under `name`, and commit the account that pays for it."""
    content = tensors.dump({"format": FORMAT, **asked}, reply)
    ins.store.write(name, content)
    paid = replace(account, replies=account.replies | {name: _hash(content)})
    Budget.load(ins.store).commit(ins.store, ins.request.run, ins.plan, paid)


def _kept(ins: Instruction, account: Account, name: str, asked: dict[str, str], what: str) -> Tensors:
    """The reply that is paid for. Given to another question, it would defeat what binds a secure sum."""
    content = ins.store.read(name) or b""
    if _hash(content) != account.replies.get(name):
        raise Refusal(
            "already_paid",
            f"{name} is not the reply that was paid for {what}. Put it back, or start a new run.",
        )
    header, reply = tensors.load(content, FORMAT, name)
    if not header.items() <= asked.items():
        raise Refusal("already_paid", f"{what} came from other weights or settings before. Start a new run.")
    return reply


def _basis(ins: Instruction, frozen: Tensors) -> str:
    """A digest of the settings and the frozen weights. `train.graph` may change when a run resumes."""
    plan = replace(ins.plan, train=replace(ins.plan.train, graph="auto"))
    return _hash(plan.to_json().encode() + safetensors.torch.save(frozen))


def _sums_name(ins: Instruction) -> str:
    return f"private/{ins.request.run}/sums.safetensors"


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
