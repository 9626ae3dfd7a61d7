"""The concerns about a finished model of which each hospital is told.

Only their names travel. So a server writes no text into a hospital's files, and no site is named to another.
"""

from typing import Literal

Concern = Literal[
    "diverged", "one_answer", "idle_site", "skipped_round", "no_probes", "partial_probes", "shared_data"
]

SENTENCES: dict[Concern, str] = {
    "diverged": "Training diverged, so the model may be of no use.",
    "one_answer": "The model gives one answer for every image at one or more hospitals that scored it.",
    "idle_site": "The network learnt nothing from one or more hospitals that were asked to train it.",
    "skipped_round": "One or more rounds left the model as it was.",
    "no_probes": "The model has no probes, although its settings asked for them.",
    "partial_probes": "The probes lack a hospital's sums, or had no images from which to learn a class.",
    "shared_data": "Some hospitals of the run share images or patient ids, so scores may be too high.",
}

# The words by which a run's summary knows the server's notes. Stored runs hold them, so they cannot change.
DIVERGED, NOT_FINITE, BAD_UPDATE = "has diverged", "holds NaN or infinity", "its update is not finite"
SKIPPED, WITHOUT = "leaves the model as it is:", "goes on without"
NO_PROBES, THE_PROBES = "The model has no probes", "The probes"  # these two begin a note
