"""`track=mlflow`: the SQLite file `RUN/mlflow.db`. A study's runs share `STUDY/mlflow.db`, to be compared.

The client is given its address, so `MLFLOW_TRACKING_URI` is not read. Importing fedwin turns telemetry off.
"""

import hashlib
import re
import time
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from fedwin.store.run_folder import RunFolder
from fedwin.store.study_folder import StudyFolder
from fedwin.tracker import Tracker

EXPERIMENT = "fedwin"
ROUND = "round"  # written after a round's other figures, so it marks that round as whole


class MLflow(Tracker):
    run_id: str | None = None

    def start(self, folder: Path, settings: dict[str, Any]) -> int:
        folder, key = folder.resolve(), RunFolder(folder).roster().run_id
        study = StudyFolder.holding(folder)
        home = study.path if study else folder
        address = "sqlite:///" + (home / "mlflow.db").as_posix().replace("%", "%25").replace("?", "%3F")
        with FileLock(home / ".mlflow.lock"):  # two runs must not both create the tables
            (home / "mlflow.db").touch(0o600)
            self.client = client = MlflowClient(address, address)
            found = client.get_experiment_by_name(EXPERIMENT)
            artifacts = (home / "mlflow_artifacts").as_uri()
            experiment = found.experiment_id if found else client.create_experiment(EXPERIMENT, artifacts)
        name = folder.relative_to(home / "runs").as_posix() if study else folder.name
        runs = client.search_runs([experiment], f"tags.fedwin_run = '{key}'")
        run = runs[0] if runs else client.create_run(experiment, tags={"fedwin_run": key}, run_name=name)
        self.run_id, self.status = run.info.run_id, "KILLED"
        client.update_run(run.info.run_id, "RUNNING")
        if not run.data.params:  # they cannot change, though `device` and the like may
            client.log_batch(run.info.run_id, params=[Param(_key(k), str(v)) for k, v in settings.items()])
        return int(run.data.metrics.get(ROUND, 0))

    def log_round(self, number: int, metrics: dict[str, float]) -> None:
        self._log(metrics | {ROUND: number}, number)

    def finish(self, scores: dict[str, float], summary: dict[str, Any]) -> None:
        self._log(scores, summary["selected_round"])
        self.status = "FINISHED"

    def close(self) -> None:
        if self.run_id:
            self.client.set_terminated(self.run_id, self.status)

    def _log(self, metrics: dict[str, float], step: int) -> None:
        assert self.run_id
        now = int(1000 * time.time())
        self.client.log_batch(self.run_id, [Metric(_key(k), v, now, step) for k, v in metrics.items()])


def _key(name: str) -> str:
    """MLflow refuses most punctuation. A name that had to change gets a hash, so two never collide."""
    plain = re.sub(r"[^\w ./-]|(?<=/)[./]|/$", "_", name)[:200]
    digest = hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:8]
    return name if plain == name else f"{plain}-{digest}"
