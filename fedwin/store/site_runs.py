"""The runs in which a hospital has taken part, as its own folder holds them.

runs/<run>/run.json  runs/<run>/scores.csv  runs/<run>/report.html  models/<run>/
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedwin.configs.plan import Plan
from fedwin.errors import UserError
from fedwin.federation.concerns import Concern
from fedwin.files import read_json, write_atomically, write_json
from fedwin.store.bundle.files import MODELS
from fedwin.store.image_scores import read_image_scores, scores_path
from fedwin.store.run_folder import RunFolder
from fedwin.store.summary import concerns_by_site
from fedwin.tasks import build_task
from fedwin.tasks.classification import ImageScores
from fedwin.tasks.scores import ScoreTable

logger = logging.getLogger(__name__)

FORMAT = 1
RUNS, RECORD = "runs", "run.json"


@dataclass(frozen=True)
class SiteRun:
    """One run, as the site that owns `folder` knows it. `scores` and `bundle` may not exist."""

    folder: Path
    run: str
    site: str
    role: str  # "train" or "unseen"
    plan: Plan
    scores: Path
    bundle: Path
    time: str = ""
    synthetic: bool = False
    concerns: Sequence[Concern] = ()  # those that the server knows of

    @classmethod
    def at_node(cls, folder: Path, run: str, site: str, role: str, plan: Plan, time: str) -> Self:
        return cls(
            folder, run, site, role, plan, folder / RUNS / run / "scores.csv", folder / MODELS / run, time
        )

    @property
    def alone(self) -> bool:
        """Whether the site trained on its own images only."""
        return self.plan.method.name == "local"

    def store(self, scores: str) -> None:
        """Write the text of the per-image scores, and then the record that says whose they are."""
        write_atomically(self.scores, scores)
        record = {"site": self.site, "role": self.role, "time": self.time, "plan": self.plan.to_dict()}
        write_json(self.scores.with_name(RECORD), {"format": FORMAT, **record})

    def table(self) -> ScoreTable:
        return read_image_scores(self.scores, build_task(self.plan))


def has_one_answer(table: ScoreTable | None) -> bool:
    """Tell whether the model gave several images the same answer, and no image another."""
    if not isinstance(table, ImageScores) or len(table) < 2:
        return False
    return bool((table.predicted == table.predicted[0]).all())


def stored_runs(folder: Path) -> list[SiteRun]:
    """Return the runs that a node has scored, the oldest first. A damaged record is passed over."""
    runs = []
    for path in folder.glob(f"{RUNS}/*/{RECORD}"):
        try:
            record = read_json(path, FORMAT)
            plan, name = Plan.from_dict(record["plan"], str(path)), path.parent.name
            runs.append(
                SiteRun.at_node(folder, name, record["site"], record["role"], plan, str(record["time"]))
            )
        except (UserError, KeyError) as error:
            logger.warning(f"The report leaves out {path}, which cannot be read: {error}")
    return sorted(runs, key=lambda run: (run.time, run.run))


def simulated_runs(folder: RunFolder) -> Iterator[SiteRun]:
    """Yield a finished simulation as each of its sites knows it. Pooled sites have no folder of their own."""
    summary, run = folder.summary(), folder.roster().run_id
    plan, concerns = Plan.of(folder.config(), summary["classes"]), concerns_by_site(summary, folder)
    for name, entry in summary["sites"].items():
        if (scores := scores_path(folder, name)).parent == (own := folder.site(name)) and own.is_dir():
            bundle = folder.bundle if folder.bundle.exists() else own / MODELS / run
            about = {"synthetic": summary["synthetic"], "concerns": concerns[name]}
            yield SiteRun(own, run, name, entry["role"], plan, scores, bundle, **about)
