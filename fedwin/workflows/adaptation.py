"""Fitting a bundle's probes and network to a few of a site's images, and choosing how far to move them."""

import itertools
import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fedwin.analysis.intervals import resampled_metrics
from fedwin.clients.batches import draw_batches, rate_factor, round_batches
from fedwin.clients.sources import Source
from fedwin.clients.step import Step
from fedwin.data import Preprocessing, Site
from fedwin.data.listing import some
from fedwin.errors import UserError
from fedwin.federation.rounds import copies
from fedwin.federation.tensors import Tensors, prefixed
from fedwin.methods import Method
from fedwin.models.running import batches_of, logits_of
from fedwin.probes.adapting import moved
from fedwin.probes.features import Features
from fedwin.probes.model import WithProbes, averaged
from fedwin.probes.solving import Probes
from fedwin.probes.sums import groups_of
from fedwin.recipe import Recipe
from fedwin.store.bundle.files import PROBES
from fedwin.store.bundle.predictor import Bundle
from fedwin.store.image_scores import site_columns
from fedwin.tasks import Decision, Segmentation
from fedwin.tasks.refitting import FOLDS
from fedwin.tasks.scores import FEWEST_OF_A_CLASS, ScoreTable, patient_numbers

logger = logging.getLogger(__name__)

STEPS = {"probes": (0.0, 0.1, 0.25, 0.5, 0.75), "network": (0.25, 0.5, 1.0)}
HIGHEST_RATE = 0.001
DOUBT = 0.5  # a longer move must lead a shorter one by so many standard errors
RESAMPLES = 200

Changes = dict[str, float]  # the step of each part that moves. The old model has none


@dataclass(frozen=True)
class Trial:
    """A move, and the scores of each image under a fit that saw none of its patient's."""

    changes: Changes
    table: ScoreTable


class Fitter:
    """Fits a bundle to the `rows` of a site. The network gets so many `updates`, which may be none."""

    def __init__(self, bundle: Bundle, site: Site, rows: np.ndarray, updates: int, seed: int) -> None:
        self.bundle, self.site, self.rows, self.updates, self.seed = bundle, site, rows, updates, seed
        self.task, self.targets = bundle.task, bundle.task.targets(site)
        self.patients = patient_numbers(site.table["patient"])
        if (count := len(set(self.patients[rows]))) < FOLDS:
            raise UserError(
                f"Adapting needs labelled images of {FOLDS} patients or more, and there are {count}."
            )
        self.groups, self.covered = self._coverage()
        self.lacking = [name for name, has in zip(bundle.classes, self.covered, strict=True) if not has]
        self.findings = bundle.plan.task == "multilabel"
        self._check_coverage()

    def trials(self) -> list[Trial]:
        """Cross-validate the old model, which comes first, and then ever longer moves."""
        parts = ["probes"] * bool(self.bundle.probed) + ["network"] * bool(self.updates)
        ladders = ([{}, *({part: step} for step in STEPS[part])] for part in reversed(parts))
        moves = [dict(item for one in each for item in one.items()) for each in itertools.product(*ladders)]
        moves.sort(key=lambda changes: (sum(changes.values()), len(changes)))
        folds, found = self._folds(), []
        for number, held in enumerate(folds):
            if self.updates:
                logger.info(
                    f"Fine-tuning for fold {number + 1} of {FOLDS}", extra={"progress": (number, FOLDS)}
                )
            found.append(self.outputs(moves, np.setdiff1d(self.rows, held), held))
        order = np.concatenate(folds)
        return [
            Trial(changes, self.table(changes, np.concatenate(outputs), order))
            for changes, *outputs in zip(moves, *found, strict=True)
        ]

    def outputs(self, moves: list[Changes], fitted: np.ndarray, scored: np.ndarray) -> list[np.ndarray]:
        """Return the collected outputs for the rows `scored` after each move towards the rows `fitted`."""
        steps = {changes.get("network", 0.0) for changes in moves}
        tuned = self._fine_tuned(fitted) if any(steps) else {}
        by_step = {step: self._network_outputs(self._towards(tuned, step), scored) for step in steps}
        found = [by_step[changes.get("network", 0.0)] for changes in moves]
        for number, probes in enumerate(self._probes(moves, fitted)):
            logits = probes.logits(self._features[scored])
            if (network := found[number]) is not None:
                logits = averaged(torch.from_numpy(network), logits, probes, self.task)
            found[number] = logits.numpy()
        return [outputs for outputs in found if outputs is not None]

    def table(self, changes: Changes, outputs: np.ndarray, rows: np.ndarray) -> ScoreTable:
        columns = site_columns(self.site, rows)
        return self.task.table(outputs, self.targets[rows], self.decision(changes), columns).reportable(1)

    def tensors(self, changes: Changes) -> Tensors:
        """Return the bundle's tensors that this move changes, when it is fitted on all rows."""
        tensors = (
            self._towards(self._fine_tuned(self.rows), changes["network"]) if "network" in changes else {}
        )
        for probes in self._probes([changes], self.rows):
            tensors |= prefixed(PROBES, probes.tensors())
        return tensors

    def decision(self, changes: Changes) -> Decision:
        """Return the decision after a move. A fit weighs classes equally, so its thresholds are even."""
        old = self.bundle.decision
        if not changes:
            return old
        kept = self.lacking if self.findings else []
        cuts = dict(zip(self.bundle.classes, old.cuts(self.bundle.classes).tolist(), strict=True))
        return Decision(
            temperature=old.temperature,
            thresholds={name: cuts[name] for name in kept},
            offsets={name: old.offsets[name] for name in kept if name in old.offsets},
            unfamiliar_above=old.unfamiliar_above if self.bundle.probed else None,
        )

    def _coverage(self) -> tuple[Tensor, np.ndarray]:
        """Return each image's groups, less those of too few patients, and which classes are left."""
        classes = len(self.bundle.classes)
        if isinstance(self.task, Segmentation):
            masks = (np.asarray(getattr(target, "mask", target)) for target in self.targets)
            groups = torch.from_numpy(np.stack([np.isin(np.arange(classes), mask) for mask in masks]))
        else:
            groups = groups_of(self.targets, classes)
        patients = [len(set(self.patients[self.rows][own > 0])) for own in groups.numpy()[self.rows].T]
        covered = np.asarray(np.reshape(patients, (classes, -1)).min(1) >= FEWEST_OF_A_CLASS)
        return groups * torch.from_numpy(covered.repeat(len(patients) // classes)), covered

    def _check_coverage(self) -> None:
        enough = f"images of {FEWEST_OF_A_CLASS} patients" + " with it and as many without" * self.findings
        if self.covered.sum() < (1 if self.findings else 2):
            wanted = "a finding that has" if self.findings else "two classes that each have"
            raise UserError(f"Adapting needs {wanted} {enough}. There are too few of {some(self.lacking)}.")
        if self.updates and self.lacking:
            risk = f"A fine-tuned network could forget {some(self.lacking)}, which no score here would show."
            if not self.bundle.probed:
                raise UserError(f"{risk} For each, give {enough}.")
            logger.warning(f"{risk} Only the probes are adapted.")
            self.updates = 0

    def _folds(self) -> list[np.ndarray]:
        """Deal the patients out in the order of their labels, so that each fold gets some of every class."""
        patients = self.patients[self.rows]
        shuffled = np.random.default_rng(self.seed).permutation(len(patients))
        order = shuffled[np.lexsort(self.groups.numpy()[self.rows[shuffled]].T)]
        dealt = list(dict.fromkeys(patients[order]))
        return [self.rows[np.isin(patients, dealt[fold::FOLDS])] for fold in range(FOLDS)]

    @cached_property
    def _features(self) -> Tensor:
        probed = self.bundle.probed
        assert probed is not None
        chunks = Features(self.site, self.bundle.plan, lambda: probed.backbone).chunks(
            np.arange(len(self.site))
        )
        return torch.cat([probed.readout(features) for _, features in chunks])

    def _probes(self, moves: list[Changes], rows: np.ndarray) -> list[Probes]:
        """Return the probes after each move, or nothing for a bundle without them."""
        if (probed := self.bundle.probed) is None:
            return []
        old = Probes(**{name: tensor.cpu() for name, tensor in probed.probes.tensors().items()})
        steps, widths = list(STEPS["probes"]), list(probed.readout.widths.values())
        ladder = moved(old, self._features[rows], self.groups[rows], widths, steps)
        found = []
        for changes in moves:
            probes = ladder[steps.index(changes["probes"])] if "probes" in changes else old
            # A network that stays as it is gives way, as the old probes do.
            if old.network_share is not None and "network" not in changes:
                probes = replace(probes, network_share=old.network_share * (1 - changes.get("probes", 0)))
            found.append(probes)
        return found

    @cached_property
    def _images(self) -> np.ndarray:
        return self.site.images(self.bundle.preprocessing)

    @cached_property
    def _network(self) -> nn.Module | None:
        """The bundle's network, in the view that predicts."""
        view = self.bundle.view(self._images)
        return view.network if isinstance(view, WithProbes) else view

    @cached_property
    def _start(self) -> Tensors:
        return {name: tensor.clone() for name, tensor in self.bundle.model.state_dict().items()}

    def _network_outputs(self, weights: Tensors, rows: np.ndarray) -> np.ndarray | None:
        if self._network is None:
            return None
        self.bundle.model.load_state_dict(self._start | weights)
        batches, targets = batches_of(self._images, rows, self.bundle.device, 16), self.targets[rows]
        outputs = logits_of(self._network, batches, lambda each: self.task.collect(each, targets, False))
        self.bundle.model.load_state_dict(self._start)
        return outputs

    def _towards(self, tuned: Tensors, step: float) -> Tensors:
        return {name: self._start[name].cpu().lerp(tensor, step) for name, tensor in tuned.items()}

    def _fine_tuned(self, rows: np.ndarray) -> Tensors:
        """Return what learns after `updates` steps on the task's loss. Norms keep their statistics."""
        bundle, start = self.bundle, self._start
        keys = bundle.plan.train
        keys = replace(
            keys,
            optimizer="adamw",
            lr=min(keys.lr, HIGHEST_RATE),
            backbone_lr=keys.backbone_lr and min(keys.backbone_lr, HIGHEST_RATE),
            epochs=math.ceil(self.updates / math.ceil(len(rows) / keys.batch_size)),
            schedule="cosine",
            warmup=0.1,
            balance=True,
        )
        plan, device = replace(bundle.plan, train=keys), bundle.device
        source = Source(self.site, self.site.images(Preprocessing.of(plan.data)), rows, rows[:0])
        draws = [[part] for part in draw_batches([rows], keys, np.random.default_rng(self.seed))][
            : self.updates
        ]
        bundle.view()  # which turns the model to the view that predicts
        step = Step(Recipe(plan, self.task, Method(plan.method)), bundle.model, device, may_capture=False)
        torch.manual_seed(self.seed)
        batches = round_batches(plan, self.task, [source], draws, self.seed, device, apart=False)
        for number, batch in enumerate(batches, 1):
            step(
                step.backpropagate,
                batch,
                torch.tensor(rate_factor(keys, number / (len(draws) + 1))).to(device),
            )
        learnt = bundle.method.roles(bundle.model).shared & dict(bundle.model.named_parameters()).keys()
        tuned = copies(bundle.model.state_dict(), learnt)
        bundle.model.load_state_dict(start)
        if not all(tensor.isfinite().all() for tensor in tuned.values()):
            raise UserError("Fine-tuning gave weights that are not finite. Try fewer updates.")
        return tuned


def choose(trials: list[Trial], metric: str, seed: int) -> Trial:
    """Return the shortest move that is about as good as the best, and whose `metric` is not below the old.

    An AUC is blind to the threshold, so balanced accuracy counts beside it.
    """
    names = [metric, "balanced_accuracy"] if metric == "auc" else [metric]
    draws = np.array(
        [[resampled_metrics(one.table, "", RESAMPLES, seed, name)[name] for name in names] for one in trials]
    )
    if not np.isfinite(draws[0, :, 0]).all():
        return trials[0]
    allowed, merit = np.flatnonzero(draws[:, 0, 0] >= draws[0, 0, 0] - 1e-9), draws.mean(1)
    gaps = merit[allowed[merit[allowed, 0].argmax()]] - merit[allowed]
    errors = np.ma.masked_invalid(gaps[:, 1:]).std(1).filled(np.inf)
    return trials[allowed[np.argmax(gaps[:, 0] <= DOUBT * errors + 1e-9)]]
