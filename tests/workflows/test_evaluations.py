"""The corruption error and retrieval, on cases worked by hand."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from fedwin import evaluate
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data.layouts.public import CORRUPTIONS
from fedwin.store.bundle.files import save_bundle
from fedwin.tasks import Decision
from fedwin.workflows.paper_benchmarks import Described, match_ranks, retrieval_metrics

TARGET = "model._target_=workflows.known_model.by_brightness"


@pytest.fixture
def measured(tmp_path):
    """Evaluate a model whose features are the mean colour, and which calls a bright image class 1."""
    config = compose(RunConfig, ["method=fedavg", TARGET, "data.image_size=8"])
    weights = {"2.weight": torch.tensor([[-1.0] * 3, [1.0] * 3]), "2.bias": torch.zeros(2)}
    save_bundle(tmp_path / "model", Plan.of(config, ["0", "1"]), weights, None, Decision())

    def measure(path):
        arguments = [f"bundle={tmp_path / 'model'}", TARGET, f"data.path={path}", f"out={tmp_path / 'out'}"]
        return None if evaluate.main(arguments) else json.loads((tmp_path / "out/summary.json").read_text())

    return measure


def write_corrupted(folder, names):
    """Four images a severity. Fog turns one white at each severity from 3, and snow all at severity 5."""
    folder.mkdir()
    labels = np.tile([0, 0, 1, 1], 5).astype(np.uint8)
    np.save(folder / "labels.npy", labels)
    for name in names:
        images = np.repeat(labels * 255, 32 * 32 * 3).reshape(20, 32, 32, 3)
        images[{"fog": [8, 12, 16], "snow": [16, 17, 18, 19], "spatter": slice(None)}.get(name, [])] = 255
        np.save(folder / f"{name}.npy", images)
    return folder


def test_the_mean_corruption_error_is_over_fifteen_corruptions_and_five_severities(measured, tmp_path):
    write_corrupted(tmp_path / "CIFAR-10-C", [*CORRUPTIONS, "spatter"])
    summary = measured(tmp_path / "CIFAR-10-C")
    assert (summary["errors"]["fog"], summary["errors"]["snow"]) == (
        [0, 0, 0.25, 0.25, 0.25],
        [0, 0, 0, 0, 0.5],
    )
    assert (summary["metric"], summary["score"], summary["notes"]) == ("mce", pytest.approx(1.25 / 75), [])
    assert "mean corruption error" in (tmp_path / "out/report.html").read_text()


def test_missing_and_damaged_corruptions_are_named(measured, tmp_path, capsys):
    folder = write_corrupted(tmp_path / "c", ["fog"])
    np.save(folder / "snow.npy", np.zeros((19, 32, 32, 3), np.uint8))
    assert measured(folder) is None
    assert "snow.npy holds uint8 [19, 32, 32, 3]" in capsys.readouterr().err
    (folder / "snow.npy").unlink()
    summary = measured(folder)
    assert summary["score"] == pytest.approx(0.15) and "not the published measure" in summary["notes"][0]


def test_average_precision_and_ranks():
    def described(*rows):
        place, person, camera = np.array(rows).T
        return Described(place[:, None].astype(float), person, camera)

    gallery = described((1, 7, 1), (2, 8, 2), (3, 7, 2), (4, 9, 2), (5, 7, 3))
    ranks = match_ranks(described((0, 7, 1), (4, 9, 1), (0, 5, 1)), gallery)
    assert [own.tolist() for own in ranks] == [[2, 4], [1], []]  # the first's own camera is left out
    expected = {"mAP": ((1 / 2 + 2 / 4) / 2 + 1) / 2, "rank-1": 0.5, "rank-5": 1, "rank-10": 1, "rank-20": 1}
    assert retrieval_metrics(ranks[:2]) == pytest.approx(expected)


def test_retrieval_on_the_market_layout(measured, tmp_path):
    greys = {
        "query/0001_c1s1_000001_00": 100,
        "query/0002_c1s1_000002_00": 200,
        "bounding_box_test/-1_c2s1_000003_00": 100,  # junk
        "bounding_box_test/0001_c1s1_000004_00": 100,  # the query's own camera
        "bounding_box_test/0000_c3s1_000005_00": 110,  # a distractor
        "bounding_box_test/0001_c2s1_000006_00": 120,
    }
    for name, grey in greys.items():
        path = tmp_path / "data/Market-1501-v15.09.15" / f"{name}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (64, 128), grey).save(path)
    summary = measured(tmp_path / "data")
    assert (summary["score"], summary["metrics"]["rank-1"], summary["metrics"]["rank-5"]) == (0.5, 0, 1)
    assert (summary["images"], summary["gallery_images"]) == (1, 3)
    assert "1 query has no match" in summary["notes"][0]
