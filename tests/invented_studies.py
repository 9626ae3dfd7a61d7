import dataclasses
import json

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from fedwin.configs.schema import RunConfig
from fedwin.files import csv_text, write_atomically, write_json
from fedwin.reports import plotting
from fedwin.store.checkpoint import Measurement
from fedwin.store.image_scores import scores_path
from fedwin.store.run_folder import Roster
from fedwin.store.study_folder import DEEPALL, SINGLE_IMAGE, Arm, Design, StudyFolder
from fedwin.tasks import Classification, Decision
from fedwin.workflows.study.design import settings_of


@pytest.fixture(scope="session", autouse=True)
def no_pdf_figures():
    """They take two seconds a study. test_latex.py turns them on again."""
    plotting.FOR_PRINT = ("svg",)


@pytest.fixture(scope="session")
def invented_study():
    """`invented_study(out, skills, ...)` writes a finished study without training.

    `skills` is {method: skill} or {method: {setting: (skill, validation score)}}. A model's logit for the
    true class is raised by its skill; methods of equal skill make the same predictions.
    """

    def write(out, skills, *, sites=("a", "b"), classes=("ill", "well"), seeds=(0, 1), images=60, **more):
        skills = {name: own if isinstance(own, dict) else {"": (own, 0.5)} for name, own in skills.items()}
        shared, kinds = settings_of(RunConfig()), more.get("kinds", {}) | {DEEPALL: DEEPALL}
        design = Design(
            protocol="leave_one_out",
            synthetic=more.get("synthetic", False),
            sites={
                site: {"images": images, "patients": 0, "classes": {}, "fingerprint": ""} for site in sites
            },
            folds=more.get("folds") or {site: [site] for site in sites},
            seeds=list(seeds),
            arms={
                name: Arm(kinds.get(name, SINGLE_IMAGE), dict.fromkeys(skills[name], shared))
                for name in skills
            },
            shared=shared,
            sweep=more.get("sweep", {}),
            given={},
        )
        folder = StudyFolder(out)
        folder.store(design)
        for job in design.jobs():
            held_out = design.folds.get(job.fold, [])
            _write_run(folder.run(job), design, held_out, job.seed, *skills[job.method][job.setting], classes)
        return folder

    return write


def _write_run(run, design, held_out, seed, skill, validation, classes):
    task, entries = Classification(list(classes)), {}
    clients = {site: [site] for site in design.sites if site not in held_out}
    write_json(run.path / "run.json", {"format": 1, **dataclasses.asdict(Roster(clients, held_out, True))})
    write_atomically(run.path / "config.yaml", json.dumps({"seed": seed}))
    for number, (site, facts) in enumerate(design.sites.items()):
        targets = np.arange(facts["images"]) % len(classes)
        noise = np.random.default_rng(number).normal(size=(len(targets), len(classes)))
        noise += 0.1 * np.random.default_rng([number, seed, 1]).normal(size=noise.shape)
        logits = noise + skill / (1 + number) * np.eye(len(classes))[targets]
        rows = (
            [
                f"/private/{i}.png",
                classes[target],
                "",
                "FM"[i // 10 % 2],
                classes[row.argmax()],
                *row.tolist(),
            ]
            for i, (target, row) in enumerate(zip(targets, softmax(logits, axis=1), strict=True))
        )
        header = ["path", "label", "patient", "sex", "prediction", *(f"p_{name}" for name in classes)]
        write_atomically(scores_path(run, site), csv_text(header, rows))
        scores = dataclasses.asdict(task.score(logits, targets, Decision()))
        entries[site] = {"role": "unseen" if site in held_out else "train", **scores}
    history = [Measurement(n, "", "", "train_loss", 1 / n) for n in (1, 2)]
    write_atomically(run.path / "metrics.csv", csv_text(Measurement._fields, history))
    summary = {"metric": task.metric, "selected_round": 2, "validation_mean": validation, "classes": classes}
    write_json(run.path / "summary.json", {"format": 1, **summary, "sites": entries, "notes": []})


@pytest.fixture(scope="session")
def findings_data(tmp_path_factory):
    """The keys for two sites of noise with three findings, of which `rare` is seldom labelled."""
    root, rng, rows = tmp_path_factory.mktemp("findings"), np.random.default_rng(0), []
    for index in range(72):
        Image.fromarray(rng.integers(0, 255, (16, 16, 3), dtype=np.uint8)).save(root / f"{index}.png")
        findings = index % 2, (1, 0, -1)[index % 3], index % 2 if index % 36 < 4 else ""
        rows.append([f"{index}.png", "ab"[index // 36], f"p{index // 2}", "FM"[index // 6 % 2], *findings])
    (root / "manifest.csv").write_text(
        csv_text(["path", "site", "patient", "sex", "mass", "fluid", "rare"], rows)
    )
    return [f"data.path={root}", "task=multilabel", "data.findings=[mass,fluid,rare]"]
