"""What must hold on a GPU. `test_gpu.py` runs this file, with TEST_GPU=simulated or real.

The simulated GPU computes on the CPU, so there a run must give the CPU's very weights.
"""

import csv
import itertools
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from devices import simulated_gpu
from support import COMPARISONS, slow_but, weights_of, write_sites

import fedwin
from fedwin import study
from fedwin.clients import handlers
from fedwin.clients.step import Step
from fedwin.configs.compose import compose
from fedwin.configs.groups import group_options
from fedwin.configs.plan import targets_of
from fedwin.configs.schema import PROBING_METHODS, RunConfig
from fedwin.devices import graphs, rows, streams
from fedwin.errors import UserError
from fedwin.nn import WindowNorm2d, seed_layers, use_reference
from fedwin.runtime.simulation import place
from fedwin.store.run_folder import RunFolder
from fedwin.workflows.run import run_simulation

SIMULATED = os.environ["TEST_GPU"] == "simulated"
if SIMULATED:
    simulated_gpu.install()
else:
    torch.backends.cudnn.allow_tf32 = False
DEVICE = torch.device(simulated_gpu.NAME if SIMULATED else "cuda", 0)
only_simulated = pytest.mark.skipif(not SIMULATED, reason="it counts what only the simulation can")

# Two sites of two equal steps, for two rounds: five steps make and check the graph, and three replay it.
KEYS = [
    "rounds=2",
    "workers=1",
    "data.image_size=16",
    "train.batch_size=4",
    "train.precision=float32",
    "select=last",
]
KEYS += ["min_images=2", "held_out=[c]", "train.optimizer=sgd", "data.augment.twice=false"]
PLAIN = "model._target_=examples.own_model.plain_net"
RESIDUAL = "model.args.widths=[8,8,8]"
FINDINGS = "task=multilabel data.findings=[Spot,Stripes] data.path={}/findings.csv"
METHODS = [name for name in group_options("method") if name not in (*COMPARISONS, *PROBING_METHODS)]
_seeds = itertools.count()


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    root = write_sites(tmp_path_factory.mktemp("data"), {site: {"x": 5, "y": 5} for site in "abc"})
    with (root / "findings.csv").open("w", newline="") as file:
        found = (
            [path, path.parts[-3], n % 2, n // 2 % 2] for n, path in enumerate(sorted(root.rglob("*.png")))
        )
        csv.writer(file).writerows([["path", "site", "Spot", "Stripes"], *found])
    return root


@pytest.fixture
def run(images, tmp_path):
    """Each test has a seed of its own, so that none gets the model and graphs that another left."""
    seed, names = next(_seeds), itertools.count()

    def run(*keys):
        model = next((key for key in keys if key.startswith("model")), PLAIN)
        given = [*KEYS, model, f"data.path={images}", f"seed={seed}", *keys, f"out={tmp_path}/{next(names)}"]
        values = dict(key.split("=", 1) for key in given)
        config = compose(RunConfig, [f"{key}={value}" for key, value in values.items()])
        with use_reference() if config.device == "cpu" else nullcontext():
            folder = run_simulation(config, plots=False)
        assert not [note for note in folder.summary()["notes"] if "without" in note]
        return folder

    return run


@pytest.fixture(autouse=True)
def used(monkeypatch):
    """How many graphs were captured and replayed, with the four replays of a graph's checks."""
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (counts.update([name]), original(*args))[1])

    count(graphs.Replayer, "_capture")
    count(torch.cuda.CUDAGraph, "replay")
    graphs._warn_once.cache_clear()
    return counts


def assert_same(first, second):
    tolerance = 0 if SIMULATED else 2e-2
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=tolerance, atol=tolerance)


def bundle_of(folder, device):
    return fedwin.load(folder.bundle, device=device, targets=targets_of(folder.config()))


def assert_predicts_alike(folder):
    pixels = np.random.default_rng(0).integers(0, 255, (10, 16, 16, 3), np.uint8)
    on_gpu, on_cpu = (bundle_of(folder, name).probabilities(pixels) for name in ("auto", "cpu"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-4 if SIMULATED else 1e-2)


def network_for(name):
    """The simulation's time goes by the number of layers."""
    keys = {"ibn_a": RESIDUAL, "ibn_b": RESIDUAL, "mixstyle": RESIDUAL, "win_win_early": "method.keep_last=2"}
    return keys.get(name, PLAIN)


@pytest.mark.parametrize("name", slow_but(METHODS, "fedwin", "fedavg", "scaffold"))
def test_every_method_federated_replays_one_graph_and_learns_what_a_cpu_does(run, used, name):
    keys = [f"method={name}", network_for(name), "method.episodes.every=1"]
    keys += ["method.episodes.steps=1"]
    folder = run(*keys)
    assert used == {"_capture": 1, "replay": 7}
    # MixStyle draws from the device's own generator.
    assert_same(folder, run(*keys, "train.graph=false" if name == "mixstyle" else "device=cpu"))
    assert_predicts_alike(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fact", "harmofl", "rsc"] if SIMULATED else COMPARISONS)
def test_a_comparison_replays_one_graph(run, used, name):
    """A graph is kept only if it gives the eager step's result. The simulation takes the most intricate."""
    folder = run(f"method={name}", "model.args.widths=[8,8]" if name == "snr" else "model.args.widths=[8]")
    assert used == {"_capture": 1, "replay": 7}
    assert_predicts_alike(folder)


@pytest.mark.parametrize("name", slow_but(METHODS, "dcn"))
def test_every_method_pooled(run, name):
    keys = [
        f"method={name}",
        network_for(name),
        "pooled=true",
        "rounds=1",
        "train.batch_size=8",
    ]
    assert_predicts_alike(run(*keys, "train.graph=false"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "method=dcn pooled=true bank=per_site train.epochs=2",
        "train.optimizer=muon data.augment.twice=true",
        "method=fedavg pooled=true train.optimizer=adamw data.augment.twice=true",
        "bank=per_site method.dcn.bank_noise=1 method.window.region=block method.consistency_on=features",
        "method=win method.window.region=pixel data.augment.blur=0.5 data.augment.gamma=0.2",
        "method=fedavg data.augment.rand_augment=0.5 data.augment.random_erasing=0.5 data.augment.cutmix=1",
        f"{FINDINGS} pooled=true method=fedavg train.epochs=2",
        f"{FINDINGS} data.val_fraction=0 train.batch_size=5",
    ],
)
def test_other_settings_replay_too(run, images, used, keys):
    keys = keys.format(images).split()
    folder = run(*keys)
    assert used["replay"] > 4 * used["_capture"] > 0
    assert_same(folder, run(*keys, "device=cpu"))
    assert_predicts_alike(folder)


@pytest.mark.parametrize("pooled", slow_but([False, True], False))
def test_segmentation(run, used, pooled):
    keys = ["task=segmentation", "data.path=null", "held_out=[]", "num_clients=2", "data.synthetic.unseen=1"]
    keys += ["data.synthetic.min_images=10", "data.synthetic.max_images=10", f"pooled={pooled}"]
    keys += ["model.args.widths=[8,8]", "method.stages=[1]", "method.early_win=false"]
    folder = run(*keys, "data.val_fraction=0.2")
    assert used["_capture"]
    assert_same(folder, run(*keys, "device=cpu"))
    assert_predicts_alike(folder)


def test_dropout_draws_afresh_as_it_does_eagerly(run, used):
    model = "model._target_=devices.uncapturable.with_dropout"
    assert_same(run("method=fedavg", model), run("method=fedavg", "train.graph=false", model))
    assert used == {"_capture": 1, "replay": 7}


def test_replays_draw_afresh_and_follow_a_new_seed(used):
    layer, x = WindowNorm2d(8).to(DEVICE), torch.randn(4, 8, 9, 9).to(DEVICE)
    replayer = graphs.Replayer("It", DEVICE)

    @torch.no_grad()
    def passes():
        seed_layers(layer, 0)
        return torch.stack([replayer.run(lambda x: [layer(x)], x)[0].cpu() for _ in range(8)])

    first = passes()
    assert len(first.unique(dim=0)) == 8
    assert torch.equal(passes(), first) and used["replay"] == 15


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Reads", "reads a value back to the host (uncapturable.py, line"),
        ("Masks", "reads a value back to the host"),
        ("Copies", "copies a tensor from the host"),
        ("DrawsOnTheHost", "draws random numbers on the host"),
        ("DrawsInPython", "draws random numbers in Python"),
        ("Counts", "changes the Python attribute Scaled.steps"),
        ("Rebinds", "other numbers, shapes or buffers"),
        ("Lists", "other numbers, shapes or buffers"),
        ("Ramps", "Ramps.start_round sets"),
        ("ChangesLate", "gives another result when it is replayed"),
        ("ReadsLate", "cannot be captured ("),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_and_says_why(run, caplog, name, reason):
    keys = "method=fedavg", f"method._target_=devices.uncapturable.{name}"
    folder = run(*keys)
    (line,) = (record.message for record in caplog.records if "CUDA graph" in record.message)
    assert reason in line and "\n" not in line
    if name != "ChangesLate":  # which counts the capture as a step
        assert_same(folder, run(*keys, "train.graph=false"))


def test_lanes_that_give_their_graphs_up_go_on(run):
    keys = "method=fedavg", "method._target_=devices.uncapturable.Ramps", "rounds=1"
    assert_same(run(*keys, "workers=2"), run(*keys, "workers=2", "train.graph=false"))


def test_a_capture_that_fails_after_the_backward_pass_leaves_no_gradient(run, monkeypatch, caplog):
    update, calls = Step._update, itertools.count(1)

    def failing(step, rate):
        if next(calls) == 5:  # the fourth step's capture
            raise RuntimeError("not permitted")
        update(step, rate)

    monkeypatch.setattr(Step, "_update", failing)
    assert_same(run("method=fedavg"), run("method=fedavg", "train.graph=false"))
    assert "cannot be captured (RuntimeError: not permitted)" in caplog.text


def test_another_thread_runs_eagerly(used):
    replayer, x = graphs.Replayer("It", DEVICE), torch.ones(2).to(DEVICE)
    for _ in range(5):
        replayer.run(lambda x: [x + 1], x)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(replayer.run, lambda x: [x + 1], 2 * x).result()[0].tolist() == [3, 3]
    assert used["replay"] == 4


def test_a_prediction_is_replayed(run, used):
    folder, pixels = (
        run("rounds=1", "train.graph=false"),
        np.random.default_rng(0).integers(0, 255, (8, 16, 16, 3)),
    )
    on_gpu, on_cpu = (bundle_of(folder, d).outputs(pixels.astype(np.uint8), 1) for d in ("auto", "cpu"))
    assert used == {"_capture": 1, "replay": 7}
    np.testing.assert_allclose(on_gpu.logits, on_cpu.logits, atol=1e-3)
    np.testing.assert_allclose(on_gpu.distances, on_cpu.distances, atol=1e-3)


@only_simulated
def test_a_round_reads_one_value_and_sends_no_pixel_or_weight_again(run, monkeypatch):
    seen = []

    def watch(name):
        original = getattr(handlers, name)

        def watched(*args):
            simulated_gpu.counts.clear()
            result = original(*args)
            seen.append((name, simulated_gpu.counts.copy()))
            return result

        monkeypatch.setattr(handlers, name, watched)
        if name in handlers.HANDLERS:
            monkeypatch.setitem(handlers.HANDLERS, name, watched)

    watch("train_round")
    run("rounds=3")
    assert seen[-1][1]["reads"] == 1 and seen[-1][1]["bytes up"] < 3 * 16 * 16 * 3
    watch("train")
    monkeypatch.setattr(handlers, "train_round", lambda *_: 0.0)
    run("method=fedavg")
    assert seen[-1] == ("train", Counter())  # it validated these weights, and has them still


@pytest.mark.skipif(SIMULATED, reason="the simulation counts reads instead")
def test_replayed_steps_never_wait(run, monkeypatch):
    step, calls = Step.__call__, itertools.count()

    def strict(*args):
        torch.cuda.set_sync_debug_mode("error" if next(calls) >= 5 else "default")
        try:
            return step(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Step, "__call__", strict)
    run("train.precision=auto")
    assert next(calls) == 8


def test_pixels_that_do_not_fit_are_read_ahead(run, monkeypatch):
    resident = run("method=fedavg", "pooled=true")
    monkeypatch.setattr(rows, "RESIDENT_SHARE", 0)
    assert rows.DeviceRows(np.zeros((2, 2)), DEVICE).tensor is None
    assert_same(resident, run("method=fedavg", "pooled=true"))


def test_lanes_change_no_result_though_they_take_turns_at_every_step(run, used, monkeypatch):
    monkeypatch.setattr(streams.Pace.__init__, "__defaults__", (0,))
    keys, model = ("method=win", "train.epochs=2"), "model._target_=devices.uncapturable.with_dropout"
    together = run(*keys, "workers=auto", model)
    assert used["_capture"] == 2
    assert_same(together, run(*keys, model))


@pytest.fixture
def short_of_memory(monkeypatch):
    """The ninth step finds none."""
    step, calls = Step.__call__, itertools.count(1)

    def failing(*args):
        if next(calls) == 9:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return step(*args)

    monkeypatch.setattr(Step, "__call__", failing)


def test_a_lack_of_memory_names_the_sizes_and_the_run_resumes(run, tmp_path, short_of_memory):
    with pytest.raises(UserError) as error:
        run("method=fedavg", "rounds=3", "workers=2")
    assert "train.batch_size=4, data.image_size=16 and 2 sites at once" in str(error.value)
    assert "workers=1" in str(error.value) and "\n" not in str(error.value)
    resumed = fedwin.run(resume=tmp_path / "0", workers=1)
    assert_same(resumed, run("method=fedavg", "rounds=3"))


def test_a_study_runs_its_folds_on_lanes_and_resumes(
    run, images, tmp_path, short_of_memory, capsys, monkeypatch
):
    monkeypatch.setattr("fedwin.workflows.study.place", lambda *args: ["cuda:0"] * len(place(*args)))
    monkeypatch.setattr("fedwin.devices.lanes.torch", SimpleNamespace(device=lambda _: DEVICE))
    keys = [key for key in KEYS if not key.startswith(("workers", "held_out"))]
    out = tmp_path / "study"
    assert (
        study.main([*keys, PLAIN, f"data.path={images}", "methods=[fedavg]", "seeds=[0]", f"out={out}"]) == 1
    )
    printed = capsys.readouterr().err
    assert printed.count("out of memory") == 1 and "3 runs at once" in printed and "Round" not in printed
    assert study.main([f"resume={out}", "workers=2", "resamples=100"]) == 0
    in_study = RunFolder(out / "runs/fedavg/c/seed_0")
    assert_same(in_study, run("method=fedavg", "seed=0"))
