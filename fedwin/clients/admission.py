"""Whether a site's policy allows a request. All of it is decided before any model is built."""

import functools
import json
import math
from collections.abc import Iterator
from datetime import UTC, date, datetime

from fedwin.clients.instruction import Instruction
from fedwin.clients.ledger import Ledger
from fedwin.clients.own_weights import own_weights
from fedwin.clients.policy import Policy
from fedwin.configs.plan import Plan
from fedwin.configs.schema import OWN_MODELS, ModelConfig
from fedwin.data.transforms import check_transforms
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.protocol import Request, Rule
from fedwin.methods import build_method, built_in
from fedwin.models import count_parameters, from_timm
from fedwin.probes.readout import input_steps
from fedwin.words import counted

LONGEST_MODEL_KEYS = 4000  # characters: a long list could describe any number of layers
_from_timm = functools.lru_cache(maxsize=8)(from_timm)  # it is asked for every message


class Refusal(UserError):
    """The server learns `rule`. The text stays in the site's log."""

    def __init__(self, rule: Rule, text: str) -> None:
        super().__init__(f"Refused ({rule}): {text}")
        self.rule = rule


def role_of(request: Request) -> str:
    return "unseen" if request.unseen else "train"


def admit(kind: str, ins: Instruction, policy: Policy, ledger: Ledger) -> None:
    """Raise a `Refusal` unless the policy allows this request."""
    if policy.expires and datetime.now(UTC).date() > date.fromisoformat(policy.expires):
        raise Refusal("expires", f"the policy expired on {policy.expires}.")
    _check_role(kind, ins.request, policy, ledger)
    if kind in protocol.PROBE_KINDS and not ins.plan.probe.enabled:
        raise Refusal("settings", f"the request is {kind}, and the settings have no probes.")
    if kind == protocol.TRAIN and not ins.plan.has_network:
        raise Refusal("settings", f"the request is {kind}, and the settings have no network.")
    check_settings(ins.plan, policy, trains=not ins.request.unseen)
    if ins.request.round > ins.plan.rounds:
        raise Refusal("settings", f"round {ins.request.round} is past the run's {ins.plan.rounds}.")
    if not ins.request.unseen:
        _check_training(kind, ins, policy, ledger)


def check_settings(plan: Plan, policy: Policy, *, trains: bool) -> None:
    if policy.approved_config and plan.digest() != policy.approved_config:
        raise Refusal("approved_config", f"the settings have the hash {plan.digest()}.")
    _check_names(plan, policy)
    _check_sizes(plan, policy, trains)
    try:
        own_weights(plan.model, policy)
    except UserError as error:
        raise Refusal("weights", str(error)) from error
    if trains:
        _check_privacy(plan, policy)
    if trains and policy.require_secure_aggregation and not plan.privacy.secure_aggregation:
        raise Refusal("require_secure_aggregation", "the run lacks privacy.secure_aggregation=true.")


def _check_privacy(plan: Plan, policy: Policy) -> None:
    keys, most = plan.privacy, policy.max_epsilon
    if most is None:
        return
    if keys.epsilon is None:
        raise Refusal("max_epsilon", f"the site trains only with privacy.epsilon, of at most {most:g}.")
    if keys.epsilon > most:
        raise Refusal("max_epsilon", f"privacy.epsilon is {keys.epsilon:g}, and the policy allows {most:g}.")
    if keys.delta > policy.max_delta:
        raise Refusal(
            "max_delta", f"privacy.delta is {keys.delta:g}, and the policy allows {policy.max_delta:g}."
        )


def _check_role(kind: str, request: Request, policy: Policy, ledger: Ledger) -> None:
    """`unseen` opens all of a site's images to scoring, so it needs its own consent, and holds for a run."""
    if request.unseen and kind not in (protocol.BACKBONE, protocol.SCORE):
        raise Refusal("roles", f"an unseen site is only scored, and the request is {kind}.")
    consenting = {"evaluate", "predict"} if request.unseen else {"train"}
    if not consenting & set(policy.roles):
        raise Refusal("roles", f"the server asks for the role {role_of(request)}, outside {policy.roles}.")
    if (before := ledger.roles.get(request.run, role_of(request))) != role_of(request):
        raise Refusal("roles", f"the site's role in run {request.run} is {before}, and cannot change.")


def _networks(plan: Plan) -> Iterator[tuple[ModelConfig, int | tuple[int, ...]]]:
    """Each network that the plan has a site build, with the size of its input."""
    yield plan.model, plan.data.input_size
    if plan.probe.enabled:
        yield plan.probe.backbone, int(plan.probe.image_size or 0)


def _check_names(plan: Plan, policy: Policy) -> None:
    method = plan.method.name
    if method not in policy.plug_ins and method not in built_in():
        raise Refusal("plug_ins", f"the method {method!r:.80} is neither built in nor allowed.")
    for model, _ in _networks(plan):
        if model.name not in (*policy.plug_ins, *OWN_MODELS) and not (
            model.architecture or _from_timm(model.name)
        ):
            raise Refusal("plug_ins", f"the model {model.name!r:.80} is neither built in nor allowed.")
    if policy.methods is not None and method not in policy.methods:
        raise Refusal("methods", f"the method {method} is not one of {policy.methods}.")


def _check_sizes(plan: Plan, policy: Policy, trains: bool) -> None:
    def at_most(rule: Rule, name: str, value: int) -> None:
        if (most := getattr(policy, rule)) is not None and value > most:
            raise Refusal(rule, f"{name} is {value:,}, and the policy allows {most:,}.")

    at_most("max_image_size", "data.image_size", max(plan.data.image_shape))
    if trains:
        at_most("max_epochs", "train.epochs", plan.train.epochs)
        at_most("max_batch_size", "train.batch_size", plan.train.batch_size)
    if plan.data.volumes.enabled:
        at_most("max_image_size", "the longest side of data.volumes.patch", max(plan.data.volumes.patch))
        _check_patches(plan, policy, trains)
    if plan.probe.enabled:  # an oblong image is read larger than either size, so its area counts
        at_most("max_image_size", "the probes' image size", math.isqrt(math.prod(input_steps(plan).shape)))
    for model, size in _networks(plan) if policy.max_parameters is not None else ():
        if len(keys := json.dumps(vars(model))) > LONGEST_MODEL_KEYS:
            raise Refusal("max_parameters", "the model's arguments are too long to be tried.")
        count = _parameters(keys, max(len(plan.classes), 2), size)
        at_most("max_parameters", "the model's number of parameters", count)


def _check_patches(plan: Plan, policy: Policy, trains: bool) -> None:
    """A batch of patches may hold no more numbers than the largest batch of images that the policy allows."""
    if policy.max_image_size is None or policy.max_batch_size is None:
        return
    numbers = math.prod(plan.data.input_shape) * (plan.train.batch_size if trains else 1)
    if numbers > (most := 3 * policy.max_image_size**2 * policy.max_batch_size):
        raise Refusal(
            "max_batch_size",
            f"a batch of data.volumes.patch={plan.data.volumes.patch} holds {numbers:,} numbers, and "
            f"max_batch_size images of max_image_size hold {most:,}. Lower it, or train.batch_size.",
        )


def _check_training(kind: str, ins: Instruction, policy: Policy, ledger: Ledger) -> None:
    plan = ins.plan
    masks_update = kind == protocol.KEYS and ins.request.round and not ins.masks_probes
    needed = (
        plan.rounds * plan.has_network
        if kind == protocol.DESCRIBE
        else int(kind == protocol.TRAIN or bool(masks_update))
    )
    if needed and policy.max_rounds is not None and ledger.updates_sent + needed > policy.max_rounds:
        raise Refusal(
            "max_rounds",
            f"{counted(ledger.updates_sent, 'update has', 'updates have')} left, "
            f"{counted(needed, 'more is', 'more are')} asked for, "
            f"and the policy allows {policy.max_rounds}.",
        )
    if (transform := plan.transform.name) and transform not in policy.plug_ins:
        raise Refusal("plug_ins", f"the transform {transform!r:.80} is not allowed.")
    if kind == protocol.DESCRIBE:
        check_transforms(plan.data.augment, plan.data.image_shape, plan.data.masks)
    if ins.setup.name in ins.request.summed and not policy.summaries:
        raise Refusal("summaries", "the episode would rest on the site's sums, which the policy withholds.")
    disclosures = build_method(plan.method).disclosures()
    if "per_site_bank" in disclosures and policy.summaries and not policy.per_site_bank:
        raise Refusal("per_site_bank", "bank=per_site needs this site's consent.")
    if more := ", ".join(sorted(disclosures - {"per_site_bank", *policy.consents})):
        raise Refusal(
            "consents", f"method={plan.method.name} shares {more}. To agree, list that in consents."
        )
    if (images := sum(len(source.train) for source in ins.sources)) < policy.min_train_images:
        raise Refusal(
            "min_train_images",
            f"the site would train on {counted(images, 'image')}, under {policy.min_train_images}.",
        )


@functools.lru_cache(maxsize=8)
def _parameters(model_keys: str, outputs: int, image_size: int | tuple[int, ...]) -> int:
    return count_parameters(ModelConfig(**json.loads(model_keys)), outputs, image_size)
