"""What a hospital takes home from a run: the model, its own scores and its report.

The server sends tensors and numbers only. The site names and writes every file itself, from the settings
that its policy has admitted.
"""

import contextlib
import hashlib
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import safetensors.torch
from torch import Tensor

from fedwin.clients import probing
from fedwin.clients.audit import entries_of, timestamp
from fedwin.clients.client import Client, Refusal
from fedwin.clients.folder import SiteFolder
from fedwin.clients.plain_words import what_left
from fedwin.configs.plan import PLUG_IN_KINDS
from fedwin.errors import UserError, os_errors
from fedwin.federation.concerns import SENTENCES
from fedwin.federation.protocol import OVERVIEW, Delivery, Packet, Part, Receipt
from fedwin.federation.tensors import Tensors, prefixed, under
from fedwin.files import make_folder
from fedwin.methods import held_weights
from fedwin.recipe import Recipe
from fedwin.reports.hospital_page import write_hospital_report
from fedwin.store.bundle.files import (
    BACKBONE,
    BANK,
    CARD,
    DESCRIPTION,
    MODELS,
    WEIGHTS,
    read_weights,
    save_bundle,
    write_description,
)
from fedwin.store.bundle.metadata import Training, read_description
from fedwin.store.bundle.predictor import Bundle
from fedwin.store.image_scores import scores_name
from fedwin.store.run_folder import REPORT
from fedwin.store.site_runs import RUNS, SiteRun, has_one_answer
from fedwin.tasks import Decision

logger = logging.getLogger(__name__)


def keep_scores(client: Client, text: str) -> None:
    """Keep a node's per-image scores under their run, as the next run replaces `scores.csv`."""
    if client.setup.folder is not None and not client.setup.simulated:
        _this_run(client).store(text)


def receive(client: Client) -> Packet[Receipt]:
    """Keep the finished model and write the site's report, or else tell which tensors the site lacks."""
    delivery, nonce = client.request.delivery, client.request.nonce
    if delivery is None:
        raise Refusal("settings", "the request does not say which model it brings.")
    if client.setup.folder is None:
        return Packet(Receipt(nonce=nonce))
    run = replace(_this_run(client), synthetic=delivery.synthetic, concerns=delivery.concerns)
    if delivery.weights_sha256 and "predict" in client.policy.roles:
        if not _holds(run.bundle, delivery, client) and (receipt := _take(client, delivery)).lacks:
            return Packet(receipt)
        _describe_training(run, client.request.round, delivery.last_round)
    elif run.alone and (own := _training_in(run.bundle)):
        _describe_training(run, own.round, delivery.last_round)
    report = run.folder / REPORT
    write_report(run, [run.folder / RUNS / run.run / REPORT, report])
    model = f"Model:  {run.bundle}" if (run.bundle / DESCRIPTION).is_file() else "No model was kept."
    logger.info(f"Run {run.run} has ended.\n{model}\nReport: {report}\nThe node waits for the next run.")
    return Packet(Receipt(nonce=nonce))


def write_report(run: SiteRun, files: list[Path]) -> None:
    """Write the site's report on a run to each of `files`, from what its own folder holds."""
    write_hospital_report(run, what_left(entries_of(SiteFolder(run.folder), run.run, OVERVIEW)), files)


def _this_run(client: Client) -> SiteRun:
    folder, request = Path(str(client.setup.folder)).absolute(), client.request
    return SiteRun.at_node(folder, request.run, client.setup.name, client.role, client.plan, timestamp())


def _training_in(folder: Path) -> Training | None:
    try:
        return read_description(folder / DESCRIPTION).training
    except UserError:
        return None


def _holds(folder: Path, delivery: Delivery, client: Client) -> bool:
    """Tell whether `folder` has this very model already, as an unseen site's has since it scored it."""
    try:
        description = read_description(folder / DESCRIPTION)
        read_weights(folder, description)
    except UserError:
        return False
    same_weights = description.weights_sha256 == delivery.weights_sha256
    return same_weights and description.decision == client.request.decision


def _take(client: Client, delivery: Delivery) -> Receipt:
    """Make a bundle of what was sent and of the frozen weights that the site holds, if that is all of it."""
    learner, nonce, sent = client.learner, client.request.nonce, client.sent_weights
    tensors, lacks = client.store.frozen(client.request.run) | sent, list[Part]()
    if learner.roles.frozen - tensors.keys():
        lacks.append("frozen")
    needs_backbone = delivery.has_probes and not under(BACKBONE, tensors)
    if needs_backbone and not probing.holds_backbone(client):
        lacks.append("backbone")
    if lacks or not sent:
        return Receipt(nonce=nonce, lacks=["trained", *lacks])
    if needs_backbone:
        tensors |= prefixed(BACKBONE, probing.backbone_weights(client))
    # Weights that each party loads itself may differ in their last bits, so then no hash can be expected.
    held = held_weights(learner.model, learner.method)
    if not held and hashlib.sha256(safetensors.torch.save(tensors)).hexdigest() != delivery.weights_sha256:
        if learner.roles.frozen - sent.keys():  # training has changed one since the site stored it
            return Receipt(nonce=nonce, lacks=["trained", "frozen"])
        raise Refusal("bad_model", "the model that the server sent does not have the SHA-256 that it states.")
    bank = tensors.pop(BANK, None)
    store_bundle(client, tensors | held, bank)
    return Receipt(nonce=nonce)


def store_bundle(client: Client, weights: Tensors, bank: Tensor | None) -> None:
    """Put a bundle under the run's name, once it has opened as one from anywhere must."""
    folder, plan = Path(str(client.setup.folder), MODELS, client.request.run), client.plan
    arrived = folder.with_name(f".{folder.name}.partial")
    try:
        save_bundle(arrived, plan, weights, bank, client.request.decision or Decision())
        args = {kind: getattr(plan, kind).args for kind in PLUG_IN_KINDS}
        try:
            model_hash = Bundle(arrived, "cpu", client.setup.targets, args=args).model_hash
        except UserError as error:
            raise Refusal("bad_model", f"the model that the server sent cannot be used. {error}") from error
        with os_errors(f"Cannot write to {folder}"):
            _set_aside(folder, model_hash)
            make_folder(folder)
            for name in (WEIGHTS, CARD, DESCRIPTION):  # a folder with the last holds a bundle
                (arrived / name).replace(folder / name)
    finally:
        shutil.rmtree(arrived, ignore_errors=True)


def _set_aside(folder: Path, model_hash: str) -> None:
    """Keep apart another model that the server has sent under this run's name. It may be in use."""
    try:
        earlier = read_description(folder / DESCRIPTION).model_hash()
    except UserError:
        return
    if earlier != model_hash:
        aside = folder.with_name(f"{folder.name}-{earlier}")
        shutil.copytree(folder, aside, dirs_exist_ok=True)
        logger.warning(f"The server has sent another model for this run. The earlier one is now in {aside}.")


def describe_own_model(client: Client) -> None:
    """Record how the model that a site has just trained alone and scored was made, if it has a folder."""
    if client.setup.folder is None:
        return
    run, request = _this_run(client), client.request
    scores = run.folder / scores_name(run.site, run.site)  # a simulated site has no other copy
    run = replace(run, scores=scores, synthetic=client.sources[0].site.synthetic)
    _describe_training(run, request.state_round or 0, request.round)


def _describe_training(run: SiteRun, kept_round: int, last_round: int) -> None:
    """Add to the description and the card how the run went. Other sites' names and scores never come."""
    concerns = {*run.concerns}
    with contextlib.suppress(UserError):  # the report tells of scores that are missing or damaged
        if has_one_answer(run.table()):
            concerns.add("one_answer")
    training = Training(
        round=kept_round,
        last_round=last_round,
        synthetic=run.synthetic,
        sites={},
        concerns=[sentence for concern, sentence in SENTENCES.items() if concern in concerns],
    )
    description = read_description(run.bundle / DESCRIPTION).model_copy(update={"training": training})
    write_description(run.bundle, description, Recipe.of(run.plan))
