"""Whether a request keeps the promise of the site's private runs, this one and all earlier ones."""

from fedwin.clients.admission import Refusal
from fedwin.clients.instruction import Instruction
from fedwin.clients.private.budget import BUDGET, Budget, fixed_settings, is_private
from fedwin.clients.private.witnesses import require_latest
from fedwin.federation import protocol
from fedwin.federation.accounting import Gaussians, gaussian_noise, tight_epsilon

CONSENT = "expose_private_images"
MAY_PAY = (protocol.DESCRIBE, protocol.KEYS, protocol.TRAIN, protocol.SUMS)


def protect(kind: str, ins: Instruction, paid: int) -> None:
    """Raise a `Refusal` unless the request is safe. `paid` is what the record's witnesses know."""
    if is_private(ins):
        _require_folder(ins)
        require_latest(ins, budget := Budget.load(ins.store), paid)
        _require_same_settings(ins, budget)
        if kind in MAY_PAY:
            _require_room(ins, budget)
    elif _reads_without_noise(ins) and CONSENT not in ins.policy.consents:
        require_latest(ins, budget := Budget.load(ins.store), paid)
        if any(account.trained for account in budget.runs.values()):
            raise Refusal(
                "private_images",
                f"the site's images have trained with differential privacy, and this run would "
                f"{'score' if ins.request.unseen else 'train on'} them without noise. To give up that "
                f"protection, list {CONSENT} in the policy's consents. To receive models unscored, "
                "take evaluate out of its roles.",
            )


def _reads_without_noise(ins: Instruction) -> bool:
    """A dry run shows both roles in turn, so its own training must not stand in the way of its scores."""
    return not ins.request.unseen or ("evaluate" in ins.policy.roles and not ins.setup.dry_run)


def _require_folder(ins: Instruction) -> None:
    if ins.setup.folder is None and not (ins.setup.simulated or ins.setup.dry_run):
        raise Refusal("folder", f"a private run must keep {BUDGET} on disk. Give the Hospital a folder=.")


def _require_same_settings(ins: Instruction, budget: Budget) -> None:
    now, account = fixed_settings(ins.plan), budget.runs.get(ins.request.run)
    then = account.settings if account else now
    if changed := [key for key in now | then if then.get(key) != now.get(key)]:
        raise Refusal("settings", f"{', '.join(changed)} cannot change within a private run.")


def _require_room(ins: Instruction, budget: Budget) -> None:
    """The whole run must fit beside what the others have released, so that none is cut short."""
    plan, policy, epsilon = ins.plan, ins.policy, ins.plan.privacy.epsilon or 0
    if policy.max_epsilon is None or not (others := budget.released_beside(ins.request.run)):
        return
    if account := budget.account_for(ins.request.run, plan, ins.sources):
        own = account.mechanism.releases(plan.rounds, count=account.own_count)
    else:  # its steps follow from a count that is yet to be paid for
        own = [Gaussians(gaussian_noise(epsilon, plan.privacy.delta))]
    if (total := tight_epsilon(others + own, policy.max_delta)) > policy.max_epsilon + 1e-9:
        raise Refusal(
            "max_epsilon",
            f"other runs have spent {tight_epsilon(others, policy.max_delta):.4g}, this one would bring "
            f"that to {total:.4g}, and the policy allows {policy.max_epsilon:g}.",
        )
