"""A DataFrame, Datasets and a function in place of files and import paths."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import identical, weights_of, write_sites
from torch import nn
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder

import fedwin
from fedwin.configs.data_schema import DataConfig
from fedwin.data.datasets import stored_datasets
from fedwin.errors import UserError

SITES = ("north", "south", "west")
SHORT = ["rounds=1", "workers=1", "data.image_size=16", "device=cpu"]
KEYS = {"method": "fedavg", "held_out": "west"}


def net_of(width, after=nn.ReLU):
    return lambda outputs: nn.Sequential(
        nn.Conv2d(3, width, 3), after(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, outputs)
    )


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("images"), {site: {"ill": 10, "well": 10} for site in SITES})


@pytest.fixture(scope="module")
def from_files(images, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return fedwin.run(*SHORT, data={"path": images}, model=net_of(4), out=out, **KEYS)


def datasets(images):
    return {site: ImageFolder(images / site) for site in SITES}


def test_a_dataframe_trains_as_its_files_do(images, from_files, tmp_path, monkeypatch):
    monkeypatch.chdir(images)
    files = sorted(Path().glob("*/*/*.png"))
    frame = pd.DataFrame([(*file.parts[:2], file) for file in files], columns=["site", "label", "path"])
    run = fedwin.run(*SHORT, data=frame.set_index("path"), model=net_of(4), out=tmp_path, **KEYS)
    assert identical(weights_of(run), weights_of(from_files))
    assert run.summary["sites"] == from_files.summary["sites"]


def test_datasets_train_as_their_files_do_and_resume_only_as_they_were(images, from_files, tmp_path):
    data = datasets(images)
    run = fedwin.run(*SHORT, data=data, model=net_of(4), out=tmp_path, example_images=1, **KEYS)
    assert identical(weights_of(run), weights_of(from_files))
    assert run.summary["classes"] == ["ill", "well"] and "west" in (tmp_path / "report.html").read_text()

    other = data | {"south": Subset(data["south"], range(1, 20))}
    for _ in ("finished", "stopped"):
        with pytest.raises(UserError, match="have changed: south"):
            fedwin.run(resume=tmp_path, data=other, model=net_of(4))
        with pytest.raises(UserError, match=r"model\._target_ was"):
            fedwin.run(resume=tmp_path, data=data, model=net_of(5))
        (tmp_path / "summary.json").unlink(missing_ok=True)
    resumed = fedwin.run(resume=tmp_path, data=datasets(images), model=net_of(4))
    assert resumed.summary["sites"] == run.summary["sites"]


def test_a_bundle_needs_its_function_again(images, from_files):
    with pytest.raises(UserError, match=r"fedwin\.load\(bundle, model=function\)"):
        fedwin.load(from_files.bundle)
    found = fedwin.load(from_files.bundle, model=net_of(4)).predict(images / "west/ill/scan0.png")
    assert found.prediction in ("ill", "well")


def test_a_closures_own_layers_are_left_alone():
    net = net_of(4)(2)
    built = fedwin.network(model=lambda outputs: net, method="fedavg")
    assert built[0].weight.equal(net[0].weight) and built[0].weight is not net[0].weight


def test_a_function_gets_the_models_args():
    built = fedwin.network("model.args.width=6", model=lambda n, width: net_of(width)(n), method="fedavg")
    assert built[0].out_channels == 6


def test_the_default_method_takes_a_network_of_one_stage():
    built = fedwin.network(model=net_of(4, lambda: nn.BatchNorm2d(4)))
    assert not isinstance(built[1], nn.BatchNorm2d)


def test_new_code_in_the_same_layers_is_used(images, from_files, tmp_path):
    class ReLU(nn.Module):
        def forward(self, values):
            return -values

    keys = {"data": {"path": images}, **KEYS}
    runs = [
        fedwin.run(*SHORT, model=net_of(4, kind), out=tmp_path / kind.__module__, **keys)
        for kind in (nn.ReLU, ReLU)
    ]
    assert [identical(weights_of(run), weights_of(from_files)) for run in runs] == [True, False]


def test_a_function_that_cannot_be_pickled_runs_in_this_process(images, from_files, tmp_path, caplog):
    lock = threading.Lock()
    keys = {"data": {"path": images}, "workers": 2, "out": tmp_path, **KEYS}
    run = fedwin.run(*SHORT, model=lambda outputs: lock and net_of(4)(outputs), **keys)
    assert identical(weights_of(run), weights_of(from_files)) and "cannot be sent to workers" in caplog.text


def test_a_study_takes_objects_and_refuses_others_later(images, tmp_path):
    keys = {"methods": "fedavg", "seeds": [0], "held_out": "west", "resamples": 100, "out": tmp_path}
    data = datasets(images)
    study = fedwin.run_study(*SHORT, data=data, model=net_of(4), **keys)
    assert [*study.results["held_out"]] == ["west"]
    assert fedwin.run_study(resume=tmp_path, data=data, model=net_of(4)).results.equals(study.results)
    with pytest.raises(UserError, match="labels of north have changed"):
        fedwin.run_study(*SHORT, data=data | {"north": data["south"]}, model=net_of(4), **keys)


def test_one_dataset_is_dealt_out(tmp_path):
    pixels = torch.rand(60, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(pixels, torch.arange(60) % 2)
    run = fedwin.run(*SHORT, "data.partition=iid", data=data, num_clients=2, method="fedwin", out=tmp_path)
    sites = run.summary["sites"]
    assert {*sites} == {"client_1", "client_2", "test"} and sites["test"]["images"] == 12
    assert "not real hospitals" in (tmp_path / "report.html").read_text()


def test_pixels_and_labels_are_stored_as_they_come(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    labels = [torch.tensor(0.1), 61.25, np.array([3]), "mild", np.float32(2)]
    data = DataConfig(cache=str(tmp_path))
    path = stored_datasets({"../a": [(pixels, label, 7) for label in labels]}, data)
    rows = pd.read_csv(path, dtype=str)
    assert [*rows["label"]] == ["0.1", "61.25", "3", "mild", "2"] and {*rows["patient"]} == {"7"}
    assert (np.asarray(Image.open(path.parent / rows["path"][0])) == pixels).all()
    assert stored_datasets({"../a": [(pixels, label, 7) for label in labels]}, data) == path
    assert len([*path.parents[1].iterdir()]) == 1


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"data": {"a": TensorDataset(torch.rand(2, 3, 8, 8)), "image_size": 32}}, "'image_size' is none"),
        ({"data": {"a": TensorDataset(torch.rand(2, 3, 8, 8))}}, r"Item 0 of the dataset of a: It must be"),
        ({"data": dict.fromkeys("aA", TensorDataset(torch.rand(2)))}, "a name of its own"),
        ({"data": {"a": TensorDataset(torch.rand(0))}}, "dataset of a is empty"),
        ({"data": pd.DataFrame({"site": ["a"]})}, "DataFrame.csv has no path column"),
        ({"data": pd.DataFrame({"site": ["a"]}), "data.path": "images"}, "Give one"),
        ({"model": nn.Linear(1, 1)}, "not the network itself"),
        ({"model": lambda: nn.Linear(1, 1)}, "number of outputs"),
        ({"model": lambda outputs: None}, "not NoneType"),
    ],
)
def test_a_mistake_is_named(keys, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        fedwin.run(method="fedavg", out=tmp_path / "run", **keys)
    assert not (tmp_path / "run").exists()


SCRIPT = """
import sys, threading
from torch import nn
from torchvision.datasets import ImageFolder
import fedwin

threading.Thread(target=threading.Event().wait, daemon=True).start()  # as in a notebook, it cannot fork

class Net(nn.Sequential):
    def __init__(self, outputs, width):
        super().__init__(
            nn.Conv2d(3, width, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
            nn.Linear(width, outputs),
        )

data = {site: ImageFolder(f"{sys.argv[1]}/{site}") for site in ("north", "south", "west")}
fedwin.run(*sys.argv[2:], data=data, model=lambda outputs: Net(outputs, 4), workers=2)
"""


@pytest.mark.slow
def test_new_interpreters_get_a_scripts_own_model(images, from_files, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    keys = [*SHORT, "method=fedavg", "held_out=[west]", f"out={tmp_path / 'run'}"]
    done = subprocess.run([sys.executable, script, images, *keys], capture_output=True, text=True)
    assert done.returncode == 0 and "does all the work" not in done.stderr, done.stderr
    assert identical(weights_of(fedwin.run(resume=tmp_path / "run")), weights_of(from_files))


@pytest.mark.slow
def test_rays_workers_get_a_lambda(images, from_files, tmp_path):
    pytest.importorskip("ray")
    run = fedwin.run(*SHORT, "runtime=ray", data=datasets(images), model=net_of(4), out=tmp_path, **KEYS)
    assert identical(weights_of(run), weights_of(from_files))
