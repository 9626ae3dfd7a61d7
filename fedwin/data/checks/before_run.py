"""What a run says of its data: all that `fedwin.check` would, in fewer lines."""

import logging

from fedwin.data.checks.copies import copies_by_kind
from fedwin.data.checks.decoded import decoded_notes, decoded_problems, masks_disagree
from fedwin.data.checks.quick import held_out_patients, left_out, quick_problems, vanished_classes
from fedwin.data.federation import Federation
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.listing import some
from fedwin.data.walk import NO_IMAGE
from fedwin.errors import raise_problems
from fedwin.words import counted

log = logging.getLogger(__name__)


def warn_of_data(federation: Federation) -> list[str]:
    """Stop at any doubt, and log every warning. Returns notes for a report, which name no file or patient."""
    sites = [*federation.train.values(), *federation.unseen.values()]
    real = [site for site in sites if not site.synthetic]
    for site in real:
        site.require_settled(Preprocessing.of(site.data))
        if site.name in federation.train:
            site.require_learnable()
        for text in site.listing.asked:
            log.info(f"{site.name}: {text}")
    raise_problems("The masks disagree", masks_disagree([site for site in real if site.data.strict]))
    warnings = [*quick_problems(federation), *decoded_notes(real), *decoded_problems(real)]
    notes = [f"{site.name}: {left_out(site)}." for site in sites if site.skipped]
    notes += vanished_classes(federation)
    notes += [f"Reading {note}" for note in federation.notes if note.startswith(f"passed over {NO_IMAGE}")]
    others = len(warnings) - len(notes)
    notes += held_out_patients(federation)
    for kind, groups in copies_by_kind(federation).items():
        warnings.append(f"{kind}: {some((' = '.join(paths[:3]) for paths in groups), 3)}.")
        count = f"{sum(map(len, groups))} files show {counted(len(groups), 'picture')}"
        notes.append(f"{kind}: {count}.")
    for warning in warnings:
        log.warning(warning)
    return [*notes, "The data drew other warnings, which fedwin.check lists."] if others > 0 else notes
