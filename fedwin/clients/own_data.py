"""What a site checks of its own images before it answers."""

from fedwin.clients.admission import Refusal
from fedwin.clients.instruction import Instruction
from fedwin.data import merge_classes, same_data
from fedwin.federation.classes import classes_at, disagreement, outside


def check_class_names(ins: Instruction) -> None:
    """Refuse to train with a label outside the run's classes, whose images would be lost."""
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
