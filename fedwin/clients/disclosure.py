"""The site's policy at the gate: which requests it admits, and what of a reply may leave.

A request is admitted or refused before any model is built.
"""

import functools
import json
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import UTC, date, datetime
from typing import Any

from fedwin.clients import alone
from fedwin.clients.client import Client, Refusal
from fedwin.clients.handlers import HANDLERS, Handler, other_classes
from fedwin.clients.policy import Policy
from fedwin.clients.sources import latest
from fedwin.configs.data_schema import OWN_STEPS
from fedwin.configs.plan import Plan, digest_of
from fedwin.configs.schema import OWN_MODELS, ModelConfig
from fedwin.data import same_data
from fedwin.data.augmentation import check_transforms
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.classes import FEWEST_PATIENTS, classes_at, outside
from fedwin.federation.protocol import (
    Evaluation,
    Packet,
    PlannedRun,
    ProtocolError,
    Rule,
    SiteEvaluation,
    Update,
)
from fedwin.methods import build_method, built_in
from fedwin.models import count_parameters, from_timm
from fedwin.probes.episodes import Episode
from fedwin.probes.model import input_steps
from fedwin.tasks import Scores
from fedwin.tasks.scores import patient_numbers
from fedwin.words import counted

UNSEEN_KINDS = (protocol.BACKBONE, protocol.SCORE, protocol.BUNDLE)  # all that an unseen site answers
PIXEL_KEYS = (*OWN_STEPS, "mask_values", "snap_masks", "mask_orientation")
LONGEST_MODEL_KEYS = 4000  # characters: a long list could describe any number of layers
STUDIES = "studies"  # in the site's folder: the hashes of each approved study's settings
OVERLAPPING_SUMS: Rule = "overlapping_sums"  # also the consent that lifts this rule
Runs = list[tuple[Plan, PlannedRun]]
_from_timm = functools.lru_cache(maxsize=8)(from_timm)  # it is asked for every message


class Disclosure:
    """The innermost protection, which every request has."""

    def __init__(self, client: Client) -> None:
        self.client, self.policy = client, client.policy

    def admit(self) -> None:
        client, policy = self.client, self.policy
        kind, plan, request = client.kind, client.plan, client.request
        _check_date(policy)
        _check_role(client)
        if kind in protocol.PROBE_KINDS and not plan.probe.enabled:
            raise Refusal("settings", f"the request is {kind}, and the settings have no probes.")
        if kind == protocol.TRAIN and not plan.has_network:
            raise Refusal("settings", f"the request is {kind}, and the settings have no network.")
        check_settings(plan, policy, trains=not request.unseen, study=_approved_study(client))
        if request.round > plan.rounds:
            raise Refusal("settings", f"round {request.round} is past the run's {plan.rounds}.")
        if not request.unseen and kind != protocol.BUNDLE:
            _check_training(client)
        if not plan.sums_securely and (request.masking or kind in protocol.STEPS):
            raise Refusal("masking", f"the request {kind} does not fit a run without secure sums.")

    def answer(self, handler: Handler | None = None) -> Packet[Any]:
        """Run the request's handler, or this one, and return what may leave, whatever it put in its reply."""
        client, policy = self.client, self.policy
        reply = (alone.answer if client.plan.trains_alone else handler or HANDLERS[client.kind])(client)
        header = reply.header
        names = {name for tensors in (reply.weights, *reply.terms.values()) for name in tensors}
        if names and names & client.learner.roles.private:
            raise ProtocolError("the reply holds a private tensor")
        if more := ", ".join(sorted(reply.terms.keys() - set(policy.consents))):
            raise Refusal("consents", f"the reply holds {more}, which the policy does not list.")
        if isinstance(header, Update) and not self._has_enough("validation"):
            header = header.model_copy(update={"validation_loss": None})
        if isinstance(header, Evaluation):
            sites = {name: self._aggregates(name, site) for name, site in header.sites.items()}
            header = header.model_copy(update={"sites": sites})
        statistics = {
            name: summary
            for name, summary in reply.statistics.items()
            if policy.summaries and self._has_enough("train", name)
        }
        return Packet(header, reply.weights, statistics, reply.terms)

    def _aggregates(self, name: str, site: SiteEvaluation) -> SiteEvaluation:
        """Return what may leave of a site's scores: with too few images, only their number."""
        if episode := site.episode:
            validated = sum(len(source.validation) for source in self.client.sources if source.name == name)
            scored = "images" if episode.images > validated else "validation"
            if episode.images < self.policy.min_images or self._shows_numbers(scored, name):
                episode = Episode(episode.images, episode.left_out)
            elif not self.policy.summaries:  # the distances are statistics of features, as a summary is
                episode = replace(episode, log_distance=[])
            return SiteEvaluation(episode=episode)
        if not self.policy.report_counts:
            site = site.model_copy(update={"evidence": None})
        part = "images" if self.client.request.unseen else "validation"
        if site == SiteEvaluation() or (self._has_enough(part, name) and not self._shows_numbers(part, name)):
            return site
        own, unseen = (
            s and Scores(images=s.images, reason="too few images") for s in (site.site, site.unseen)
        )
        return SiteEvaluation(site=own, unseen=unseen, unknown_images=site.unknown_images)

    def _shows_numbers(self, part: str, name: str) -> bool:
        """Tell whether the labels are numbers of so few patients that scores could be solved for them."""
        for source in self.client.sources:
            if source.name == name and source.site.has_numbers:
                patients = source.patients[source.validation] if part == "validation" else source.patients
                return len(set(patient_numbers(patients))) < min(FEWEST_PATIENTS, self.policy.min_images)
        return False

    def _has_enough(self, part: str, name: str | None = None) -> bool:
        """Tell whether that `part` of the site of that name, or of all the client's, has `min_images`."""
        sources = (source for source in self.client.sources if name in (None, source.name))
        return sum(len(getattr(source, part)) for source in sources) >= self.policy.min_images


def admit_overview(client: Client) -> tuple[list[Plan], Runs]:
    """Refuse an overview, or a study of which the policy would refuse a part. Return its plans and runs."""
    policy, study = client.policy, client.request.study
    _check_date(policy)
    if not client.plan.privacy.secure_aggregation:
        raise Refusal("settings", "class names are compared for an overview only under signed keys.")
    _check_sizes(client.plan, replace(policy, max_parameters=None), trains=False)
    if not {"train", "evaluate"} & set(policy.roles):
        raise Refusal("roles", f"an overview needs the role train or evaluate, outside {policy.roles}.")
    if study is None:
        return [], []
    try:
        plans = [Plan.from_dict(json.loads(text), "the server") for text in study.plans]
        runs = [(plans[run.plan], run) for run in study.runs]
    except (ValueError, IndexError, UserError) as error:
        raise Refusal("settings", f"the study cannot be read: {error}") from error
    digests = [plan.digest() for plan in plans]
    if policy.approved_config not in (None, digest_of(digests), *(digests if len(plans) == 1 else ())):
        raise Refusal("approved_config", f"the study has the hash {digest_of(digests)}.")
    if more := [column for column in study.group_by if column not in policy.group_by]:
        raise Refusal("group_by", f"the study groups by {more[0]!r:.80}, outside {policy.group_by}.")
    for place, unseen in sorted({(run.plan, run.unseen) for run in study.runs}):
        if (role := "evaluate" if unseen else "train") not in policy.roles:
            raise Refusal("roles", f"the study needs the role {role}, outside {policy.roles}.")
        check_settings(plans[place], policy, trains=not unseen, study=digests)
        if not unseen:
            _check_terms(plans[place], policy)
    training = [(plan, run) for plan, run in runs if not run.unseen]
    _check_updates(client, sum(run.rounds for plan, run in training if plan.has_network))
    if few := [run.summed for _, run in training if 0 < run.summed < policy.min_summed_sites]:
        raise Refusal(
            "min_summed_sites", f"a fold sums {few[0]} sites, and the policy needs {policy.min_summed_sites}."
        )
    if study.folds > 1 and any(run.summed and not plan.trains_alone for plan, run in training):
        _check_overlap(policy)
    if policy.approved_config:
        client.store.write(f"{STUDIES}/{policy.approved_config}", "\n".join(digests).encode())
    return plans, runs


def _check_overlap(policy: Policy) -> None:
    """Refuse sums such as A + B, A + C and B + C, from which each site's own terms follow."""
    if policy.require_secure_aggregation and OVERLAPPING_SUMS not in policy.consents:
        raise Refusal(
            OVERLAPPING_SUMS,
            "the study sums this site with overlapping sets of others. From those sums the server and the "
            "training sites could work out its first update and its statistics: see docs/privacy.md. "
            f"To accept that, list {OVERLAPPING_SUMS} in the policy's consents.",
        )


def _approved_study(client: Client) -> list[str]:
    """Return the hashes that a server showed for the policy's `approved_config`, if that is a study's."""
    approved = client.policy.approved_config
    stored = client.store.read(f"{STUDIES}/{approved}") if approved else None
    return (stored or b"").decode(errors="replace").split()


def _check_date(policy: Policy) -> None:
    if policy.expires and datetime.now(UTC).date() > date.fromisoformat(policy.expires):
        raise Refusal("expires", f"the policy expired on {policy.expires}.")


def _check_role(client: Client) -> None:
    """Refuse a role without consent, or a new one within a run. `unseen` opens all images to scoring."""
    request, role, roles = client.request, client.role, client.policy.roles
    if request.unseen and client.kind not in UNSEEN_KINDS:
        raise Refusal("roles", f"an unseen site is only scored, and the request is {client.kind}.")
    consenting = {"evaluate", "predict"} if request.unseen else {"train"}
    if not consenting & set(roles):
        raise Refusal("roles", f"the server asks for the role {role}, outside {roles}.")
    if (before := client.ledger.roles.get(request.run, role)) != role:
        raise Refusal("roles", f"the site's role in run {request.run} is {before}, and cannot change.")


def check_settings(plan: Plan, policy: Policy, *, trains: bool, study: Collection[str] = ()) -> None:
    """Raise a `Refusal` unless the policy allows a run with these settings, alone or as one of a `study`."""
    approved = policy.approved_config
    if approved and plan.digest() not in (study if digest_of(study) == approved else [approved]):
        raise Refusal("approved_config", f"the settings have the hash {plan.digest()}.")
    _check_names(plan, policy)
    _check_sizes(plan, policy, trains)
    try:
        policy.find_weights(plan.model)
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


def _networks(plan: Plan) -> Iterator[tuple[ModelConfig, int | tuple[int, ...]]]:
    """Yield each network that the plan has a site build, with the size of its input."""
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
    if policy.max_parameters is None:
        return
    for place, (model, size) in enumerate(_networks(plan)):
        if len(json.dumps(vars(model))) > LONGEST_MODEL_KEYS:
            raise Refusal("max_parameters", "the model's arguments are too long to be tried.")
        asked = model, max(len(plan.classes), 2), size
        count = latest(f"parameters {place}", asked, functools.partial(count_parameters, *asked))
        at_most("max_parameters", "the model's number of parameters", count)


def _check_patches(plan: Plan, policy: Policy, trains: bool) -> None:
    """Refuse a batch of patches with more numbers than the largest batch of images that is allowed."""
    if policy.max_image_size is None or policy.max_batch_size is None:
        return
    numbers = math.prod(plan.data.input_shape) * (plan.train.batch_size if trains else 1)
    if numbers > (most := 3 * policy.max_image_size**2 * policy.max_batch_size):
        raise Refusal(
            "max_batch_size",
            f"a batch of data.volumes.patch={plan.data.volumes.patch} holds {numbers:,} numbers, and "
            f"max_batch_size images of max_image_size hold {most:,}. Lower it, or train.batch_size.",
        )


def _check_training(client: Client) -> None:
    kind, plan, policy = client.kind, client.plan, client.policy
    if kind == protocol.DESCRIBE:
        needed = plan.rounds if plan.has_network else 0
    else:
        masks_update = kind == protocol.KEYS and client.request.round > 0 and not client.masks_probes
        needed = int(kind == protocol.TRAIN or masks_update)
    _check_updates(client, needed)
    _check_terms(plan, policy)
    if kind == protocol.DESCRIBE:
        check_transforms(plan.data.augment, plan.data.image_shape, plan.data.masks)
    if client.setup.name in client.request.summed and not policy.summaries:
        raise Refusal("summaries", "the episode would rest on the site's sums, which the policy withholds.")
    check_train_images(client.train_images, policy)


def _check_updates(client: Client, needed: int) -> None:
    policy, ledger = client.policy, client.ledger
    if needed and policy.max_rounds is not None and ledger.updates_sent + needed > policy.max_rounds:
        raise Refusal(
            "max_rounds",
            f"{counted(ledger.updates_sent, 'update has', 'updates have')} left, "
            f"{counted(needed, 'more is', 'more are')} asked for, "
            f"and the policy allows {policy.max_rounds}.",
        )


def _check_terms(plan: Plan, policy: Policy) -> None:
    """Refuse a transform, or anything that a method shares, to which the site has not consented."""
    if (transform := plan.transform.name) and transform not in policy.plug_ins:
        raise Refusal("plug_ins", f"the transform {transform!r:.80} is not allowed.")
    disclosures = build_method(plan.method).disclosures()
    if "per_site_bank" in disclosures and policy.summaries and not policy.per_site_bank:
        raise Refusal("per_site_bank", "bank=per_site needs this site's consent.")
    if more := ", ".join(sorted(disclosures - {"per_site_bank", *policy.consents})):
        raise Refusal(
            "consents", f"method={plan.method.name} shares {more}. To agree, list that in consents."
        )


def check_train_images(images: int, policy: Policy) -> None:
    if images < policy.min_train_images:
        raise Refusal(
            "min_train_images",
            f"the site would train on {counted(images, 'image')}, under {policy.min_train_images}.",
        )


def check_data(client: Client) -> None:
    """Refuse a training site's request if its images have changed within the run, or have other classes."""
    if client.request.unseen or client.kind == protocol.BUNDLE:
        return
    if client.kind != protocol.DESCRIBE:
        check_unchanged(client)
    # The images of a label outside the classes would be lost, or told apart in a sum.
    classes = client.plan.classes
    if classes and any(outside(classes_at(source.site), classes) for source in client.sources):
        raise other_classes(client, classes)


def check_unchanged(client: Client) -> None:
    """Refuse other images than the run's first. The server still weighs a restarted node by those."""
    source, store, name = client.sources[0], client.store, f"fingerprints/{client.request.run}"
    if client.setup.simulated or not source.site.data.path:
        return
    first = store.read(name)
    if first is not None and not same_data(first.decode(errors="replace"), source.fingerprint):
        raise Refusal("changed_data", "the site's images or labels are not those with which this run began.")
    if first != source.fingerprint.encode():
        store.write(name, source.fingerprint.encode())
    # The same files give other pixels or masks under other keys.
    keys = json.dumps({key: getattr(source.site.data, key) for key in PIXEL_KEYS}, default=str).encode()
    if (first := store.read(f"{name}-reading")) is None:
        store.write(f"{name}-reading", keys)
    elif first != keys:
        began = first.decode(errors="replace")
        raise Refusal("changed_data", f"this run began with other keys under data, which were {began}.")
