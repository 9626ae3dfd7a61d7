"""What an unseen hospital does with the final model: keep it, score it, or both, as its policy says."""

from pathlib import Path

from fedwin.clients import evaluation
from fedwin.clients.job import Job
from fedwin.federation.protocol import Evaluation, Packet, SiteEvaluation
from fedwin.store.bundle.files import save_bundle
from fedwin.tasks import Decision

MODELS = "models"  # in the site's folder: a bundle for each run


def score(job: Job) -> Packet[Evaluation]:
    """A training site is scored on its validation images, and keeps its own tensors instead."""
    if job.request.unseen and "predict" in job.policy.roles:
        _keep_bundle(job)
    if job.request.unseen and "evaluate" not in job.policy.roles:
        return Packet(Evaluation(nonce=job.request.nonce, sites={job.setup.name: SiteEvaluation()}))
    return evaluation.score(job)


def _keep_bundle(job: Job) -> None:
    request, setup = job.request, job.setup
    if setup.folder is not None:
        job.learner.load(job.weights)  # which checks that they fit
        folder = Path(setup.folder, MODELS, request.run)
        save_bundle(folder, job.plan, job.weights, job.banks.get(setup.name), request.decision or Decision())
