"""What an unseen hospital does with the final model: keep it, score it, or both, as its policy says."""

from pathlib import Path

from fedwin.clients import evaluation
from fedwin.clients.backbone import backbone_weights
from fedwin.clients.instruction import Instruction
from fedwin.clients.own_data import other_classes
from fedwin.federation import protocol
from fedwin.federation.classes import classes_at, seems_renamed
from fedwin.federation.protocol import Evaluation, Packet, SiteEvaluation
from fedwin.methods import held_weights
from fedwin.store.bundle.files import probe_tensors, save_bundle
from fedwin.tasks import Decision

MODELS = "models"  # in the site's folder: a bundle for each run


def score(ins: Instruction) -> Packet[Evaluation]:
    """A training site is scored on its validation images, and keeps its own tensors instead."""
    if ins.request.unseen and "predict" in ins.policy.roles:
        _keep_bundle(ins)
    if ins.request.unseen and "evaluate" not in ins.policy.roles:
        return Packet(Evaluation(nonce=ins.request.nonce, sites={ins.setup.name: SiteEvaluation()}))
    at_a_node = ins.request.unseen and not ins.setup.simulated  # a simulation has compared its folders
    if at_a_node and seems_renamed(classes_at(ins.sources[0].site), ins.plan.classes):
        raise other_classes(ins, ins.plan.classes)
    return evaluation.score(ins)


def _keep_bundle(ins: Instruction) -> None:
    request, setup = ins.request, ins.setup
    if setup.folder is not None:
        ins.learner.load(ins.weights)  # which checks that they fit
        folder = Path(setup.folder, MODELS, request.run)
        weights = ins.weights | held_weights(ins.learner.model, ins.learner.method)
        if protocol.PROBES in ins.terms:
            weights |= probe_tensors(ins.terms[protocol.PROBES], backbone_weights(ins))
        save_bundle(folder, ins.plan, weights, ins.banks.get(setup.name), request.decision or Decision())
