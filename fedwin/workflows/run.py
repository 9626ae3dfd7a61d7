"""A simulated run, new or resumed, and the preparation that every run shares."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from fedwin.analysis.intervals import check_column
from fedwin.clients.compliance import check_compliance
from fedwin.clients.folder import SiteFolder
from fedwin.clients.gate import LOG
from fedwin.clients.home import write_report
from fedwin.clients.policy import POLICY
from fedwin.clients.setup import Setup, Simulated
from fedwin.configs.command_schema import EvaluateConfig
from fedwin.configs.data_schema import DataConfig
from fedwin.configs.hub import Published
from fedwin.configs.plan import targets_of, training_targets
from fedwin.configs.schema import RunConfig
from fedwin.configs.starting_bundle import StartingBundle
from fedwin.data import (
    Federation,
    Preprocessing,
    Site,
    merge_classes,
    open_federation,
    same_data,
    warn_of_data,
)
from fedwin.data.augmentation import check_transforms
from fedwin.devices import OutOfMemory
from fedwin.errors import UserError, os_errors, raise_problems
from fedwin.federation.classes import check_named, check_own_sites
from fedwin.files import read_file, write_atomically
from fedwin.methods import build_method
from fedwin.models.pretrained import check_digest
from fedwin.nn import use_reference
from fedwin.probes.backbone import check_weights
from fedwin.recipe import Recipe
from fedwin.reports.run_page import write_run_report
from fedwin.reports.tracking import track_afterwards, tracker_class
from fedwin.runtime.grpc.vouching import certify_simulated, with_certificates
from fedwin.runtime.simulation import check_runtime, simulate
from fedwin.store.checkpoint import LATEST
from fedwin.store.run_folder import REPORT, Roster, RunFolder
from fedwin.store.site_runs import simulated_runs
from fedwin.strategies.secure import collector_of
from fedwin.strategies.selection import check_sampling
from fedwin.tasks.metrics import LABELS
from fedwin.workflows.evaluate import HEADLINES, evaluate_bundle, measure_of
from fedwin.workflows.ignored_keys import warn_of_ignored
from fedwin.workflows.policies import simulated_policies

logger = logging.getLogger(__name__)

C = TypeVar("C", bound=RunConfig)

POOLED = "pooled"  # the one client of `pooled=true`


def run_simulation(config: RunConfig, *, plots: bool = True) -> RunFolder:
    """Train and score. Whatever can be checked is checked before the folder is made."""
    folder, config = open_folder(config), with_absolute_paths(config)
    if config.evaluate_on:
        measure_of(config.evaluate_on)
    if folder.finished:
        track_afterwards(folder, config.track)
    else:
        check_runtime(config)
        federation = _open(config)
        roster = _roster(config, federation)
        policies = simulated_policies(config, [*roster.clients, *roster.unseen])
        if config.resume:
            roster = _resumed_roster(folder, roster)
        else:
            _check_classes(config, federation)
            check_model(config, merge_classes([site.classes for site in federation.train.values()]))
        check_probes(config)
        with working_in(folder, config, roster):
            for client, policy in policies.items():
                SiteFolder(folder.site(client)).write(POLICY, policy.to_yaml().encode())
            logger.info(f"Run folder: {folder.path}")
            _simulate(config, folder, roster, federation)
    if plots:
        write_run_report(
            folder,
            group_by=config.group_by,
            prevalence=config.prevalence,
            example_images=config.example_images,
        )
        _write_hospital_reports(folder)
    if awaits_evaluation(config, folder):
        with folder.lock():
            _make_way(config, folder)
            _evaluate(config, folder)
    return folder


def awaits_evaluation(config: RunConfig, folder: RunFolder) -> bool:
    """Whether a finished run lacks its scores on `evaluate_on`. Those it has are of its stored settings'."""
    wanted = with_absolute_paths(config).evaluate_on
    is_there = (folder.evaluation / "summary.json").is_file()
    return bool(wanted) and not (is_there and wanted == folder.config().evaluate_on)


def open_folder(config: RunConfig) -> RunFolder:
    """The folder of the run to resume, or an unused one, which is not made yet."""
    warn_of_ignored([(config.method, config.method_keys)])
    return RunFolder(Path(config.resume).expanduser()) if config.resume else RunFolder.unused(config.out)


@contextlib.contextmanager
def working_in(folder: RunFolder, config: RunConfig, roster: Roster) -> Iterator[None]:
    """Lock the folder, and store the run's settings and roster in it.

    A resumed run gets its settings back if the block ends in an error before it has stored a round.
    """

    def progress() -> list[int]:
        return [
            path.stat().st_mtime_ns for name in (LATEST, "summary.json") for path in folder.path.glob(name)
        ]

    if config.resume and config.model.holds_weights and config.model.weights_source:
        check_digest(Published(config.model.weights_source), config.model)  # a resume may give them anew
    with folder.lock():
        paths = (
            [folder.path / "config.yaml", *folder.path.glob(f"sites/*/{POLICY}")] if folder.started else []
        )
        stored, before = {path: read_file(path) for path in paths}, progress()
        try:
            if config.resume:
                folder.store_config(config)
                folder.store_roster(roster)
            else:
                folder.start(config, roster)
            if roster.simulated and config.privacy.secure_aggregation:
                certify_simulated(folder)
            yield
        except Exception:
            if progress() == before:
                for path, content in stored.items():
                    with contextlib.suppress(UserError):  # a full disk must not hide the first error
                        write_atomically(path, content)
            raise


def with_vouchers(config: RunConfig, roster: Roster, kit: str | Path | None) -> Roster:
    """The roster of real nodes, with the certificates from the server's kit if its sums need them."""
    return with_certificates(roster, kit) if config.privacy.secure_aggregation else roster


def check_rounds(config: RunConfig, sites: int) -> None:
    """Raise now what would stop the rounds of a run that has so many training sites."""
    method = build_method(config.method)
    method.check(config, sites)
    check_sampling(config, method, sites)
    collector_of(config).check(config, method, sites)
    for name in config.track:
        tracker_class(name)


def check_model(config: RunConfig, classes: list[str]) -> None:
    """Raise now what building the task, the method or the model would raise later."""
    check_named(config.data)
    if (bundle := StartingBundle.of(config.model)) and (seen := bundle.learnt_from & {*config.held_out}):
        logger.warning(f"The starting bundle learnt from a site called {min(seen)}, so that is not unseen.")
    recipe, shape = Recipe.of(config, classes), config.data.input_shape
    plan, model = recipe.plan, recipe.model(start=config.model)
    wanted = [len(recipe.task.classes), *(shape[1:] if plan.data.masks else [])]
    with torch.no_grad(), use_reference():
        found = list(getattr(model.eval()(torch.zeros(1, *shape)), "shape", [0]))[1:]
    if found != wanted:
        raise UserError(
            f"task={plan.task} needs outputs of the shape {wanted} for an image, and the model "
            f"{config.model._target_ or config.model.name} gives {found}. "
            f"Use model={'unet' if plan.data.masks else 'small'}, or another that fits."
        )
    check_compliance(plan, recipe.method, model)
    if recipe.method.refusal and not config.resume:
        raise UserError(recipe.method.refusal)
    check_transforms(plan.data.augment, plan.data.image_shape, plan.data.masks)


def check_probes(config: RunConfig) -> None:
    """Fetch the probes' frozen network if need be, and raise now what loading it would raise later."""
    if config.probe.enabled:
        check_weights(config.probe)


def check_task(config: RunConfig, sites: Iterable[Site]) -> None:
    """Raise if the sites have masks and the task is not segmentation."""
    masked = [site for site in sites if site.has_masks and not site.synthetic]
    if masked and not config.data.masks:
        raise UserError(f"{masked[0].data.path} lists masks and no labels. Add task=segmentation.")
    if not config.data.structures and any(len(site.classes) > 2 for site in masked):
        logger.warning(
            "Each class of the masks is scored alone. If one lies inside another, as the cup does in the "
            "disc, say so: data.structures={disc:[1,2],cup:[2]}."
        )


def with_absolute_paths(config: C) -> C:
    """The settings with absolute paths, so that a resume or a worker finds the files from any folder."""

    def absolute(owner: dict[str, Any], *keys: str) -> dict[str, Any]:
        return {key: str(Path(owner[key]).expanduser().absolute()) for key in keys if owner.get(key)}

    data, model, places = config.data, config.model, ("path", "image_root", "cache")
    sites = {name: keys | absolute(keys, *places) for name, keys in data.site_keys.items()}
    data = dataclasses.replace(data, **absolute(vars(data), *places), sites=sites or data.sites)
    if model.weights_file:
        model = dataclasses.replace(model, **absolute(vars(model), "pretrained"))
    return dataclasses.replace(config, data=data, model=model, **absolute(vars(config), "evaluate_on"))


def _write_hospital_reports(folder: RunFolder) -> None:
    """Give each simulated site the report that its node would write. The run's one bundle serves them all."""
    for run in simulated_runs(folder):
        write_report(run, [run.folder / REPORT])


def _make_way(config: RunConfig, folder: RunFolder) -> None:
    """Move the scores on other data aside, and only then store which data the next are of."""
    if (folder.evaluation / "summary.json").is_file():
        places = (folder.evaluation.with_suffix(f".old-{number}") for number in itertools.count(1))
        aside = next(place for place in places if not place.exists())
        with os_errors(f"Cannot write to {folder.path}"):
            folder.evaluation.rename(aside)
        logger.info(f"The earlier evaluation is now in {aside}")
    stored = folder.config()
    if stored.evaluate_on != config.evaluate_on and folder.roster().simulated:  # serve refuses the key
        folder.store_config(dataclasses.replace(stored, evaluate_on=config.evaluate_on))


def _evaluate(config: RunConfig, folder: RunFolder) -> None:
    kept = {key: getattr(config.data, key) for key in ("cache", "label_map", "mask_values")}
    keys = EvaluateConfig(
        bundle=str(folder.bundle),
        data=DataConfig(path=config.evaluate_on, **kept),
        out=str(folder.evaluation),
        device=config.device if config.runtime.address is None else "auto",
    )
    for kind, target in targets_of(config).items():
        getattr(keys, kind).update(_target_=target, args=getattr(config, kind).args)
    summary, _ = evaluate_bundle(keys)
    score = "undefined" if summary["score"] is None else f"{summary['score']:.3f}"
    logger.info(
        f"{(LABELS | HEADLINES)[summary['metric']]} on {summary['site']}: {score}. See {folder.evaluation}"
    )


def _open(config: RunConfig) -> Federation:
    """Read every site once, here, where an error can name its file."""
    federation = open_federation(
        config.data, seed=config.seed, num_clients=config.num_clients, held_out=config.held_out
    )
    check_rounds(config, len(federation.train))
    if config.min_sites > (clients := 1 if config.pooled else len(federation.train)):
        raise UserError(f"min_sites={config.min_sites} is more than the {clients} that train.")
    sites = [*federation.train.values(), *federation.unseen.values()]
    check_task(config, sites)
    check_column(config.group_by, (name for site in sites for name in site.table.columns))
    for site in sites:
        site.images(Preprocessing.of(config.data))
    return federation


def _check_classes(config: RunConfig, federation: Federation) -> None:
    """Compare whole sites: the parts that `num_clients` makes of one would vouch for each other."""
    if config.num_clients and not config.data.is_synthetic:
        federation = open_federation(
            config.data, seed=config.seed, num_clients=None, held_out=config.held_out
        )
    train, unseen = [*federation.train.values()], [*federation.unseen.values()]
    check_own_sites(config.data, train, unseen, pooled=config.pooled)


def _roster(config: RunConfig, federation: Federation) -> Roster:
    names = sorted(federation.train)
    if config.pooled and POOLED in federation.unseen:
        raise UserError(f"With pooled=true, no held-out site can be called {POOLED}. Rename it.")
    return Roster(
        clients={POOLED: names} if config.pooled else {name: [name] for name in names},
        unseen=sorted(federation.unseen),
        simulated=True,
        notes=warn_of_data(federation),
        fingerprints={
            name: site.fingerprint() for name, site in (federation.train | federation.unseen).items()
        },
    )


def require_same_data(folder: RunFolder, now: dict[str, str]) -> None:
    """Refuse to resume a run unless each site's fingerprint `now` is of the data that the run had."""
    then = folder.roster().fingerprints
    changed = (name for name in sorted(then | now) if not same_data(then.get(name, ""), now.get(name, "")))
    raise_problems(f"Cannot resume {folder.path}, as these sites' images or labels have changed", changed)


def _resumed_roster(folder: RunFolder, now: Roster) -> Roster:
    """The stored roster with today's form of the fingerprints, if the sites' data are the same `now`."""
    then = folder.roster()
    if not then.simulated:
        raise UserError(f"{folder.path} is a deployed run. Resume it with fedwin.serve.")
    require_same_data(folder, now.fingerprints)
    return dataclasses.replace(then, fingerprints=now.fingerprints)


def _simulate(config: RunConfig, folder: RunFolder, roster: Roster, federation: Federation) -> None:
    images = {name: len(site) for name, site in (federation.train | federation.unseen).items()}
    setups = [
        Setup(
            name=client,
            folder=str(folder.site(client).absolute()),
            data=config.data,
            simulated=Simulated(sites, config.num_clients, config.held_out),
            device=config.device,
            threads=config.threads,
            targets=training_targets(config),
        )
        for client, sites in (roster.clients | {name: [name] for name in roster.unseen}).items()
    ]
    threads, logs = torch.get_num_threads(), [folder.site(setup.name) / LOG for setup in setups]
    before = {log: log.stat().st_size for log in logs if log.is_file()}
    try:
        simulate(config, folder, setups, images)
    except OutOfMemory:
        raise
    except UserError as error:
        # Simulated sites' logs are the user's own, so the cause need not stay hidden.
        if grown := [log for log in logs if log.is_file() and log.stat().st_size > before.get(log, 0)]:
            log = max(grown, key=lambda path: path.stat().st_mtime)
            raise UserError(f"{error}\n{log} ends: {log.read_text().splitlines()[-1]}") from error
        raise
    finally:
        torch.set_num_threads(threads)
