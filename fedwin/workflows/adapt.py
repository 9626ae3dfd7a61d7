"""What `fedwin.adapt` does: from a bundle and a few labelled images to a new bundle."""

import logging

import numpy as np

from fedwin.analysis.intervals import estimates_of
from fedwin.configs.command_schema import AdaptConfig
from fedwin.data import Site
from fedwin.data.listing import some
from fedwin.errors import UserError
from fedwin.federation.classes import seems_renamed
from fedwin.store.bundle.files import save_adapted
from fedwin.store.bundle.metadata import Adaptation, Measured
from fedwin.store.bundle.predictor import Bundle
from fedwin.words import counted
from fedwin.workflows.adaptation import Fitter, Trial, choose
from fedwin.workflows.evaluate import open_labelled
from fedwin.workflows.receiving import new_folder, open_bundle

logger = logging.getLogger(__name__)

TASKS = ("classification", "multilabel", "segmentation")


def adapt_bundle(config: AdaptConfig) -> Adaptation:
    """Write the bundle `out`, whole or not at all, and return what its card says of the adaptation."""
    bundle = open_bundle(config)
    updates = _updates(config, bundle)
    with new_folder(config.out, bundle) as folder:
        site = open_labelled(config, bundle)
        rows = _usable_rows(site, bundle)
        fitter = Fitter(bundle, site, rows, updates, config.seed)
        _warn(site, len(rows), bundle)
        trials = fitter.trials()
        chosen = choose(trials, bundle.task.metric, config.seed)
        record = Adaptation(
            site=site.name,
            images=len(rows),
            patients=len(set(fitter.patients[rows])) if chosen.table.has_patients else None,
            original=bundle.model_hash,
            changes=chosen.changes,
            lacking=fitter.lacking,
            before=_measured(trials[0], bundle, config.seed),
            after=_measured(chosen, bundle, config.seed),
        )
        tensors, decision = fitter.tensors(chosen.changes), fitter.decision(chosen.changes)
        save_adapted(folder, bundle.folder, bundle.description, bundle.plan, tensors, decision, record)
    return record


def _updates(config: AdaptConfig, bundle: Bundle) -> int:
    """Return how many updates the network gets, or raise if this bundle cannot be adapted as asked."""
    plan = bundle.plan
    if plan.task not in TASKS:
        raise UserError(f"A bundle of task={plan.task} cannot be adapted: only {', '.join(TASKS)} can.")
    if plan.data.bags:
        raise UserError(
            "A model of bags cannot be adapted. fedwin.evaluate refit=true refits its thresholds."
        )
    if bundle.probed:
        return config.updates if config.fine_tune and plan.has_network and not bundle.adapts else 0
    if not config.fine_tune:
        raise UserError("fine_tune=false leaves nothing to adapt, as this bundle has no probes.")
    if bundle.adapts:
        raise UserError(
            f"The network of method={plan.method.name} cannot be fine-tuned: it fits itself to the images "
            "that it predicts. To fit its thresholds, use fedwin evaluate with refit=true."
        )
    return config.updates


def _usable_rows(site: Site, bundle: Bundle) -> np.ndarray:
    rows = np.flatnonzero(bundle.task.known(bundle.task.targets(site)))
    if not (site.has_masks or site.findings) and (
        not len(rows) or seems_renamed(site.classes, bundle.classes)
    ):
        raise UserError(
            f"{site.name} has the classes {some(site.classes, 30)}, and the bundle knows "
            f"{some(bundle.classes, 30)}. Rename them with data.label_map={{yours:theirs}}."
        )
    return rows


def _warn(site: Site, used: int, bundle: Bundle) -> None:
    for note in site.listing.notes:
        logger.warning(note)
    if left_out := len(site) - used + site.skipped:
        logger.warning(
            f"{counted(left_out, 'image')} left out: unreadable, or of no class that the bundle knows."
        )
    if site.name in bundle.description.learnt_from:
        logger.warning(
            f"The bundle has learnt from a site called {site.name}. Those images flatter its scores."
        )


def _measured(trial: Trial, bundle: Bundle, seed: int) -> dict[str, Measured]:
    found = estimates_of(trial.table, "", seed=seed)
    names = dict.fromkeys([bundle.task.metric, "balanced_accuracy"])
    return {
        name: Measured(value=one.value, low=one.low, high=one.high)
        for name in names
        if (one := found.get(name))
    }
