"""What a site checks of its own images before it answers."""

from statistics import median

from fedwin.clients.admission import Refusal
from fedwin.clients.instruction import Instruction
from fedwin.data import same_data

FEW_CLASSES = 10
RARE_CLASSES = "rare_classes"


def check_class_names(ins: Instruction) -> None:
    """Class names leave the site and end in the bundle, so they must not be the names of patients."""
    least = ins.policy.min_images
    for site in (source.site for source in ins.sources):
        own_labels = not (site.has_masks or site.findings) and site.data.layout in ("auto", "folders")
        counts = [*site.counts().values()] if own_labels and RARE_CLASSES not in ins.policy.consents else []
        if len(counts) > FEW_CLASSES and median(counts) < least:
            raise Refusal(
                "consents",
                f"{site.name} has {len(counts)} classes, most of under {least} images, so they may be "
                f"patients' folders. If they are classes, list {RARE_CLASSES} in the policy's consents, "
                "or lower min_images.",
            )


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
