"""A hospital's answer before any run: whether it would see a study through, and an overview of its data."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fedwin import __version__
from fedwin.clients import disclosure, dp
from fedwin.clients.client import Client, Refusal
from fedwin.clients.evaluation import pairing_of
from fedwin.clients.handlers import in_place_of_names, other_classes
from fedwin.data import Federation, Preprocessing, Site, open_site, split_site
from fedwin.data.checks import FEW_IMAGES, decoded_problems, table_problems
from fedwin.data.duplicates import copies_among, is_flat
from fedwin.federation.classes import classes_at, outside
from fedwin.federation.protocol import Overview, Packet, Problem, SiteOverview
from fedwin.tasks.evidence import is_small, without_small

logger = logging.getLogger(__name__)


def answer(client: Client) -> Packet[Overview]:
    """Admit the request, and return only what may leave. No handler runs, and no model is built."""
    (plans, runs), policy = disclosure.admit_overview(client), client.policy
    dp.admit_study(client, runs)
    plan = plans[0] if plans else client.plan
    # The server's keys choose columns of the manifest, so a site that approves settings takes no others.
    # The kind of label chooses none, and without it each number would pass for a class.
    data = plan.site_data(client.setup.data)
    if policy.approved_config and not plans:
        data = replace(client.setup.data, label_kind=data.label_kind)
    site = open_site(data, client.setup.name)
    _check_data(client, site, runs)
    header: dict[str, Any] = {"nonce": client.request.nonce, "version": __version__}
    try:
        if instead := in_place_of_names(client, site):
            return Packet(Overview(**header, **instead))
        if client.plan.classes and not site.findings and outside(classes_at(site), client.plan.classes):
            raise other_classes(client, client.plan.classes, [site])
        named = True
    except Refusal as refusal:
        if refusal.rule != "classes":
            raise
        logger.warning(str(refusal))
        named = False
    may_count = policy.report_counts and dp.allows_exact_counts(client, plans)
    found = _counted(site, policy.min_images, named) if may_count else {}
    classes = dict.fromkeys(_class_counts(site)) if named else {}
    problems = [*([] if named else ["unshared_classes"]), *(_problems(site) if may_count else ())]
    facts = {"classes": classes, "problems": problems, **found}
    own = SiteOverview(synthetic=site.synthetic, pairing=pairing_of(client, site.fingerprint()), **facts)
    return Packet(Overview(**header, site=own))


def _check_data(client: Client, site: Site, runs: disclosure.Runs) -> None:
    """Refuse a study that the site's data would stop."""
    study = client.request.study
    if study and (absent := [column for column in study.group_by if column not in site.table]):
        logger.warning(f"The data have no column {', '.join(absent)}, so this site has no such groups.")
    training = [plan for plan, run in runs if not run.unseen]
    for fraction, seed in {(plan.data.val_fraction, plan.seed) for plan in training}:
        disclosure.check_train_images(
            len(split_site(site, val_fraction=fraction, seed=seed)[0]), client.policy
        )


def _class_counts(site: Site) -> dict[str, int]:
    counts = site.counts()
    return {name: counts[name] for name in site.findings or counts}


def _counted(site: Site, least: int, named: bool) -> dict[str, Any]:
    """Count images, patients and classes. No count is small, nor what is left of the images without it."""
    if len(site) < least:
        return {}
    counts = _class_counts(site) if named else {}
    if site.findings or site.has_masks:  # which overlap, so each is a table of its own
        stated = [without_small([count, len(site) - count], least)[0] for count in counts.values()]
    else:
        stated = without_small([*counts.values()], least)
    patients = len({patient.casefold() for patient in site.table["patient"]} - {""})
    return {
        "images": len(site),
        "patients": None if is_small(patients, least) else patients,
        "classes": dict(zip(counts, stated, strict=True)),
    }


def _problems(site: Site) -> Iterator[Problem]:
    """Name each kind of problem that the site has. `fedwin check` on its own machine names the files."""
    table, labels = site.table, site.listing.table["label"].to_numpy()
    if len(site) < FEW_IMAGES:
        yield "few_images"
    if site.skipped or site.decoded.failures:
        yield "unreadable"
    if site.synthetic or not len(site) or (site.decoded.failures and not site.skipped):
        return
    if len(site.classes) == 1:
        yield "one_class"
    splits = {
        (patient.casefold(), split) for patient, split in zip(table["patient"], table["split"], strict=True)
    }
    if max(Counter(patient for patient, split in splits if patient and split).values(), default=0) > 1:
        yield "patient_in_two_splits"
    if copies := copies_among([site]):
        yield "copies"
    if any(len({labels[row] for _, row in group}) > 1 for group in copies):
        yield "copies_differ"
    site.awaits_keys = True
    if any(map(is_flat, site.previews(Preprocessing.of(site.data))[0])):
        yield "flat_images"
    if any(decoded_problems([site])):
        yield "pixels"
    if table_problems(Federation({site.name: site}, {})):
        yield "table"
