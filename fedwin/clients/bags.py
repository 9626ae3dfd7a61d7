"""Training on bags. A pass without gradients weighs every picture, and a round trains on a draw of them."""

import numpy as np
import torch

from fedwin.clients.learner import Learner
from fedwin.clients.sources import Source
from fedwin.data.bags import Bags
from fedwin.federation.tensors import Tensors
from fedwin.models.running import bag_batches
from fedwin.tasks.attention import Attention, standing
from fedwin.tasks.classification import UNKNOWN

DRAWS = 16  # pictures of each bag in a round
SHARPNESS = 1.5  # the log of how much likelier a picture is drawn, for each deviation of its standing


def rows_trained(source: Source) -> np.ndarray:
    """Return the source's training rows, each as often as an epoch takes it."""
    return source.train.repeat(DRAWS) if isinstance(source.images, Bags) else source.train


@torch.no_grad()
def telling_pictures(learner: Learner, domain: int, source: Source, banks: Tensors, seed: int) -> Source:
    """Return a source of pictures, drawn from each training bag by their standing; or, without bags, itself.

    As the model learns, a bag with a finding gives the pictures that show it, and a normal bag those that are
    most easily mistaken. Drawn by the attention itself, they would stay even while the model is unsure, and a
    faint finding would not be learnt.
    """
    if not isinstance(bags := source.images, Bags):
        return source
    learner.turn_to(domain, learner.split_bank(banks.get(source.name)))
    model, attention = learner.method.site_view(learner.model), Attention.of(learner.plan)
    batches = bag_batches(bags[source.train], learner.device, attention.pooled)
    drawn, findings, rng = [], [], np.random.default_rng([seed, domain])
    for rows, target in zip(batches.members, source.targets(learner.task)[source.train], strict=True):
        logits = torch.cat([model(batch).float() for batch in batches.of(rows)]).cpu()
        evidence = attention.evidence(logits.nan_to_num(0, 0, 0).double())
        weights = (SHARPNESS * standing(evidence)).softmax(0).numpy()
        present = np.flatnonzero(target == 1) if target.ndim else np.empty(0, int)
        for column in rng.choice(present if len(present) else weights.shape[1], DRAWS):
            drawn.append(rng.choice(rows, p=weights[:, column]))
            findings.append(column)
    pictures = Source(source.site.pictures, bags.pictures, np.array(drawn), np.empty(0, int))
    if (targets := pictures.targets(learner.task)).ndim == 2:
        # A picture that was drawn for one of its bag's findings may or may not show the others.
        own = targets[drawn, findings]
        targets[targets == 1] = UNKNOWN
        targets[drawn, findings] = own
    return pictures
