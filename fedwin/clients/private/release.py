"""The gate's part in a private run: pay for what depends on training images, or withhold it."""

import hashlib
import json
import logging
from collections.abc import Callable
from typing import Any

import safetensors.torch

from fedwin.clients.admission import Refusal
from fedwin.clients.instruction import Instruction
from fedwin.clients.private.budget import BUDGET, Account, Budget, fixed_settings
from fedwin.clients.private.gradients import trainable
from fedwin.clients.private.randomness import normal
from fedwin.errors import UserError
from fedwin.federation import protocol, tensors
from fedwin.federation.accounting import count_noise
from fedwin.federation.protocol import DataReport, Evaluation, Packet, Update
from fedwin.federation.tensors import Tensors
from fedwin.turns import off_turn
from fedwin.words import counted

logger = logging.getLogger(__name__)

FORMAT = 1
Handler = Callable[[], Packet[Any]]


def private_reply(kind: str, ins: Instruction, handler: Handler) -> Packet[Any]:
    """`handler()`, which in a private run is paid for, on disk, before this returns."""
    if ins.plan.privacy.epsilon is None or ins.request.unseen:
        return handler()
    if kind == protocol.DESCRIBE:
        return _with_noisy_counts(handler(), _account(ins) or _opened(ins))
    if kind == protocol.BACKBONE:
        return handler()
    try:
        if ins.plan.has_network:
            ins.learner.step  # noqa: B018  (making it checks that the method and the model comply)
    except UserError as error:
        raise Refusal("settings", str(error)) from error
    if (account := _account(ins)) is None:
        raise UserError(f"The site's {BUDGET} has no account of this run. Restore it from a backup.")
    bare = Update(nonce=ins.request.nonce)
    if kind == protocol.TRAIN:
        return Packet(bare, _trained(ins, handler, account))
    if kind == protocol.SUMS:
        return Packet(bare, statistics=_summed(ins, handler, account))
    header = handler().header
    if not isinstance(header, Evaluation):  # which rests on validation images alone
        return Packet(bare)
    sites = {name: s.model_copy(update={"paid_rounds": account.rounds}) for name, s in header.sites.items()}
    return Packet(header.model_copy(update={"sites": sites}))


def _account(ins: Instruction) -> Account | None:
    account, now = Budget.load(ins.store).runs.get(ins.request.run), fixed_settings(ins.plan)
    if account and (
        changed := [key for key in now | account.settings if account.settings.get(key) != now.get(key)]
    ):
        raise Refusal("settings", f"{', '.join(changed)} cannot change within a private run.")
    return account


def _opened(ins: Instruction) -> Account:
    """A new run's account, in which the counts are paid for."""
    plan, run, data = ins.plan, ins.request.run, [source.fingerprint for source in ins.sources]
    budget = Budget.load(ins.store).handed_to(run, plan, data)
    if (account := budget.runs.get(run)) is None:
        noise = count_noise(plan.privacy.epsilon or 0)
        images = {s.name: max(round(len(s.train) + noise * normal(()).item()), 1) for s in ins.sources}
        account = Account(fixed_settings(plan), data, images, 0, 0).paid(plan, 0)
    budget.save(ins.store, run, account)
    return account


def _with_noisy_counts(reply: Packet[DataReport], account: Account) -> Packet[DataReport]:
    sites = {
        name: facts.model_copy(update={"train_images": account.images[name]})
        for name, facts in reply.header.sites.items()
    }
    return Packet(reply.header.model_copy(update={"sites": sites}))


def released_sums(ins: Instruction) -> Tensors:
    """The noisy sums that this run was sent, by site."""
    name = _sums_name(ins)
    if (content := ins.store.read(name)) is None:
        raise UserError(
            f"The site has paid for {name}, which is gone. It cannot be made again: start a new run."
        )
    header, sums = tensors.load(content, FORMAT, name)
    if header["question"] != _hash(ins.request.plan.encode()):
        raise Refusal("settings", "the probes' sums of this run were released under other settings.")
    return sums


def _summed(ins: Instruction, handler: Handler, account: Account) -> Tensors:
    """The probes' one release. It is kept before it is paid for, and whoever asks again gets the same."""
    if not account.probes:
        if not (sums := handler().statistics):
            return {}
        header = {"format": FORMAT, "question": _hash(ins.request.plan.encode())}
        ins.store.write(_sums_name(ins), tensors.dump(header, sums))
        Budget.load(ins.store).save(ins.store, ins.request.run, account.paid(ins.plan, account.rounds, True))
    return released_sums(ins) if ins.policy.summaries else {}


def _sums_name(ins: Instruction) -> str:
    return f"private/{ins.request.run}/sums.safetensors"


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _trained(ins: Instruction, handler: Handler, account: Account) -> Tensors:
    """A round that is held again gets the same weights, which tell nothing new and cost nothing."""
    run, roles = ins.request.run, ins.learner.roles
    name = f"private/{run}/round-{ins.request.round % 2}.safetensors"  # a resume goes back one at most
    start = {key: tensor for key, tensor in ins.weights.items() if key in roles.shared}
    asked = _hash(safetensors.torch.save(start))
    question = json.dumps([ins.request.round, asked])
    if (content := ins.store.read(name)) is not None:
        header, weights = tensors.load(content, FORMAT, name)
        if header["question"] == question:
            return weights
    if account.rounds >= ins.plan.rounds:
        logger.warning(
            f"{ins.setup.name} has spent this run's privacy budget on {counted(account.rounds, 'round')}. "
            f"In round {ins.request.round} it returns the server's weights untrained."
        )
        return start
    trained = handler().weights
    learnt = {id(parameter) for parameter in trainable(ins.learner.model).values()}
    names = (k for k, p in ins.learner.model.named_parameters(remove_duplicate=False) if id(p) in learnt)
    weights = start | {key: trained[key] for key in names}  # a buffer goes back as it came
    paid = account.paid(ins.plan, account.rounds + 1)
    with off_turn():
        Budget.load(ins.store).save(ins.store, run, paid)
        ins.store.write(name, tensors.dump({"format": FORMAT, "question": question}, weights))
    return weights
