"""What a site checks of its own images before it answers."""

import json

from fedwin.clients.admission import Refusal
from fedwin.clients.instruction import Instruction
from fedwin.configs.data_schema import OWN_STEPS
from fedwin.data import merge_classes, same_data
from fedwin.federation.classes import classes_at, disagreement, outside

PIXEL_KEYS = (*OWN_STEPS, "mask_values", "snap_masks", "mask_orientation")


def check_class_names(ins: Instruction) -> None:
    """Refuse a label outside the request's classes. Its images would be lost, or told apart in a sum."""
    if ins.plan.classes and any(outside(classes_at(one.site), ins.plan.classes) for one in ins.sources):
        raise other_classes(ins, ins.plan.classes)


def other_classes(ins: Instruction, classes: list[str]) -> Refusal:
    """The refusal whose text shows the site's names, and what would join them to `classes`."""
    names = merge_classes(classes_at(source.site) for source in ins.sources)
    alone = ins.setup.simulated is None
    return Refusal("classes", disagreement(ins.plan.data, ins.setup.name, names, classes, alone=alone))


def check_unchanged(ins: Instruction) -> None:
    """A node may be restarted in mid-run, and the server still weighs it by the images that it first had."""
    source = ins.sources[0]
    if ins.setup.simulated or not source.site.data.path:
        return
    name, now = f"fingerprints/{ins.request.run}", source.fingerprint.encode()
    if (first := ins.store.read(name)) is not None and not same_data(
        first.decode(errors="replace"), source.fingerprint
    ):
        raise Refusal("changed_data", "the site's images or labels are not those with which this run began.")
    if first != now:
        ins.store.write(name, now)
    _check_same_reading(ins)


def _check_same_reading(ins: Instruction) -> None:
    """The same files give other pixels or masks under other keys."""
    name, data = f"fingerprints/{ins.request.run}-reading", ins.sources[0].site.data
    now = json.dumps({key: getattr(data, key) for key in PIXEL_KEYS}, default=str)
    if (first := ins.store.read(name)) is None:
        ins.store.write(name, now.encode())
    elif first != now.encode():
        began = first.decode(errors="replace")
        raise Refusal("changed_data", f"this run began with other keys under data, which were {began}.")
