"""What a site's audit log says has left, in words for someone who has read no manual."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from fedwin.federation import protocol
from fedwin.federation.secure.layout import LONG_BYTES, MASKED
from fedwin.reports.hospital_page import Outgoing

Entry = dict[str, Any]
Content = tuple[str, str]  # a thing that left, and who can read it

READABLE = "The server can read it."
SUMMED = "Masked: the server can read only its sum with other hospitals'."
NOISY = "Noise was added here first (differential privacy)."


_TRIALS = "Scores and losses by round and threshold, over all validation images"
_HOLDINGS = "Which parts of the model this hospital already has"
# By kind: a few words for the console, and what the reply holds, unless that depends on its entry.
_WORDS = {
    protocol.DESCRIBE: ("counts and classes", ""),
    protocol.CALIBRATE: ("first statistics", ""),
    protocol.TRAIN: ("trained on this site's images", ""),
    protocol.VALIDATE: ("scored the round's model", _TRIALS),
    protocol.BACKBONE: ("the probes' frozen network", _HOLDINGS),
    protocol.SUMS: ("sums for the probes", ""),
    protocol.EPISODE: (
        "scored the probes",
        "Probes' scores, and how unusual the images look, over all together",
    ),
    protocol.TUNE: ("tried thresholds", _TRIALS),
    protocol.SCORE: (
        "scored the final model",
        "The final model's scores, over many images together",
    ),
    protocol.BUNDLE: ("the finished model", _HOLDINGS),
    protocol.OVERVIEW: (
        "a look at the data",
        "Outside any run, for a check or a study: class names, counts of images and patients, and kinds of "
        "problem in the data",
    ),
} | dict.fromkeys(
    protocol.STEPS, ("a step of a secure sum", "Public keys, signatures and shares for secure sums")
)
_NOTHING = "An acknowledgement, with nothing that comes from images"
_EVIDENCE = "For intervals and charts: resampled scores, and counts of answers, also by any allowed group"
_WEIGHTS = "The model's weights after training here"
_SUMMARY = "Means and spreads of image features, over many images"
_STATISTICS = {
    protocol.CALIBRATE: _SUMMARY,
    protocol.TRAIN: _SUMMARY,
    protocol.SUMS: "Each class's number of training images, and sums of their features",
}
_TERMS = {"control_variates": "Each round's mean gradient", "mean_spectrum": "The images' mean spectrum"}


def purpose_of(kind: str) -> str:
    return _WORDS[kind][0] if kind in _WORDS else "audit.jsonl has the reply"


def what_left(entries: list[Entry]) -> Outgoing:
    """Count the messages of a run that held each thing, in the order in which those first left."""
    private = is_private(entries)
    counts = Counter(content for entry in entries for content in contents_of(entry, private))
    sizes = [entry.get("bytes", 0) for entry in entries if entry["kind"] != protocol.OVERVIEW]
    return Outgoing(len(sizes), sum(sizes), counts)


def is_private(entries: list[Entry]) -> bool:
    """Tell whether these entries are of a run with differential privacy."""
    return any(site.get("unit") or site.get("spent") for entry in entries for site in _sites(entry))


def contents_of(entry: Entry, private: bool) -> list[Content]:
    """Return each thing that a message held, with who can read it."""
    kind = entry["kind"]
    if "error" in entry:
        return [(f"A refusal or a failure, told only as: {entry['error']['reason']}", READABLE)]
    if kind not in _WORDS:
        return [(f"Replies of the kind {kind}; audit.jsonl has their text, and names any arrays", READABLE)]
    if kind in _STATISTICS:
        return [*_contribution(entry, private)] or [(_NOTHING, READABLE)]
    if kind == protocol.DESCRIBE:
        return [(what, READABLE) for what in _description(entry, private)]
    if kind == protocol.SCORE and not any(site.get("site") or site.get("unseen") for site in _sites(entry)):
        return [(_NOTHING, READABLE)]
    more = [_EVIDENCE] if any(site.get("evidence") for site in _sites(entry)) else []
    return [(what, READABLE) for what in (_WORDS[kind][1], *more)]


def _sites(entry: Entry) -> list[Entry]:
    sites = entry.get("header", {}).get("sites")
    return [site for site in sites.values() if isinstance(site, dict)] if isinstance(sites, dict) else []


def _description(entry: Entry, private: bool) -> Iterator[str]:
    noise = " (the training count with noise)" if private else ""
    yield f"The software's version, and the numbers of training and validation images{noise}"
    if entry["header"].get("key") or entry["header"].get("tags"):
        yield "Keyed hashes, to compare class names with other hospitals'"
    if any(site.get("classes") for site in _sites(entry)):
        yield "The names of the classes"
    if any(site.get("label_scale") for site in _sites(entry)):
        yield "The mean and deviation of the labels, rounded, over all training images"


def _contribution(entry: Entry, private: bool) -> Iterator[Content]:
    """Yield the parts of a reply that may hold weights, statistics and a method's further terms."""
    masked = MASKED in entry["statistics"]
    how = (f"{NOISY} " if private else "") + (SUMMED if masked else READABLE)
    if entry["weights"]:
        yield _WEIGHTS + (", and any extras that the policy allows" if masked else ""), how
    # A masked reply does not show its parts. Of statistics, a private run has only the probes' sums.
    # Its first number is a 1, by which the server sees that the masks cancel, and may be the only one.
    has_statistics = entry["statistics"] and entry["statistics"] != {MASKED: [LONG_BYTES]}
    if has_statistics and (entry["kind"] == protocol.SUMS or not private):
        yield _STATISTICS[entry["kind"]] + (", unless withheld" if masked else ""), how
    for term in entry.get("terms", {}):
        yield _TERMS.get(term, f"The method's term {term}"), how
    if any(entry["header"].get(loss) is not None for loss in ("train_loss", "validation_loss")):
        yield "The mean training loss of each round", READABLE
