"""What must hold on a GPU. `test_gpu.py` runs this file, with TEST_GPU=simulated or real.

The simulated GPU computes on the CPU, so there a run must give the CPU's very weights. The product takes
`Method.capturable` and `CAPTURABLE_MODELS` on trust, and these cases hold both.
"""

import csv
import itertools
import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from devices import simulated_gpu
from devices.step_trace import Trace
from support import COMPARISONS, slow_but, weights_of, write_sites

import fedwin
from fedwin import devices, study
from fedwin.clients import training
from fedwin.clients.learner import Learner
from fedwin.clients.optimisers import Optimisers
from fedwin.clients.step import CAPTURABLE_MODELS, Batch, Step
from fedwin.configs.compose import compose, group_options
from fedwin.configs.plan import Plan, targets_of
from fedwin.configs.schema import PROBING_METHODS, ModelConfig, RunConfig
from fedwin.data.augmentation import draw_changes
from fedwin.devices import graphs
from fedwin.errors import UserError
from fedwin.methods import Method
from fedwin.nn import WindowNorm2d, seed_layers, use_reference
from fedwin.runtime.pool import Pool, Worker
from fedwin.store.run_folder import RunFolder
from fedwin.workflows.run import run_simulation

SIMULATED = os.environ["TEST_GPU"] == "simulated"
if SIMULATED:
    simulated_gpu.install()
else:
    torch.backends.cudnn.allow_tf32 = False
DEVICE = torch.device(simulated_gpu.NAME if SIMULATED else "cuda", 0)
only_simulated = pytest.mark.skipif(not SIMULATED, reason="it counts what only the simulation can")

# Two sites of two equal steps, for two rounds: three steps warm up, and five replay the graph.
KEYS = [
    "rounds=2",
    "workers=1",
    "data.image_size=16",
    "train.batch_size=4",
    "train.precision=float32",
    "select=last",
]
KEYS += ["min_images=2", "held_out=[c]", "train.optimizer=sgd", "data.augment.twice=false"]
KEYS += ["train.graph=true"]  # as most cases have a small network of their own
ONE_GRAPH = {"_capture": 1, "replay": 5}
PLAIN = "model._target_=examples.own_model.plain_net"
RESIDUAL = "model.args.widths=[8,8,8]"
FINDINGS = "task=multilabel data.findings=[Spot,Stripes] data.path={}/findings.csv"
METHODS = [name for name in group_options("method") if name not in (*COMPARISONS, *PROBING_METHODS, "local")]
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
    """How many graphs were captured and replayed."""
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (counts.update([name]), original(*args))[1])

    count(graphs.Replayer, "_capture")
    count(torch.cuda.CUDAGraph, "replay")
    graphs.warn_eager.cache_clear()
    return counts


@pytest.fixture
def obstacles(monkeypatch):
    """Why one graph could not stand for the second and third steps, as a list of one: None if it could."""
    take, calls, traces, found = Step._take, itertools.count(1), [], []

    def traced(step, *args):
        if next(calls) not in (2, 3):
            return take(step, *args)
        traces.append(Trace(lambda: take(step, *args), DEVICE, [step.recipe.method, *step.model.modules()]))
        found.extend(later.difference(earlier) for earlier, later in itertools.pairwise(traces))
        return traces[-1].result

    monkeypatch.setattr(Step, "_take", traced)
    return found


def warnings_in(caplog):
    return [record.message for record in caplog.records if "CUDA graph" in record.message]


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
def test_every_method_federated_replays_one_graph_and_learns_what_a_cpu_does(run, used, obstacles, name):
    keys = [f"method={name}", network_for(name), "method.episodes.every=1"]
    keys += ["method.episodes.steps=1"]
    folder = run(*keys)
    assert obstacles == [None] and used == ONE_GRAPH
    # MixStyle draws from the device's own generator.
    assert_same(folder, run(*keys, "train.graph=false" if name == "mixstyle" else "device=cpu"))
    assert_predicts_alike(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPARISONS)
def test_a_comparison_replays_one_graph_and_learns_what_it_does_eagerly(run, used, obstacles, name):
    keys = f"method={name}", "model.args.widths=[8,8]" if name == "snr" else "model.args.widths=[8]"
    folder = run(*keys, "train.graph=auto")
    assert obstacles == [None] and used == ONE_GRAPH
    assert_same(folder, run(*keys, "train.graph=false"))
    assert_predicts_alike(folder)


# The transformers are small ones of the same code, as the presets' would need a download.
NARROW = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
NARROW |= {"image_size": 32, "patch_size": 8}
PRESETS = {name: ModelConfig(name=name) for name in sorted(CAPTURABLE_MODELS)}
PRESETS["facebook/dinov2-small"].architecture = NARROW | {"model_type": "dinov2"}
PRESETS["google/vit-base-patch16-224"].architecture = NARROW | {"model_type": "vit"}
PRESETS["lora"] = replace(PRESETS["facebook/dinov2-small"], tune="lora")
PRESETS["unet_resnet18"] = ModelConfig(name="resnet18", decoder="unet")


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_network_does_the_same_at_each_step(used, obstacles, name):
    keys = ["method=win", "data.image_size=64", "data.augment.twice=false", "train.optimizer=sgd"]
    keys += ["task=segmentation"] if "unet" in name else []
    plan = replace(Plan.of(compose(RunConfig, keys), ["x", "y"]), model=PRESETS[name])
    step = Learner(plan, 1, DEVICE).step
    parts = (
        torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8),
        torch.randint(2, (2, 64, 64) if plan.data.masks else (2,)),
        draw_changes(2, plan.data.augment, torch.Generator()),
        torch.zeros(1, 2),
    )
    batch, rate = Batch(*(part.to(DEVICE) for part in parts)), torch.tensor(0.01).to(DEVICE)
    step.model.train()
    for _ in range(graphs.WARM_UP + 1):
        loss = step(step.backpropagate, batch, rate)
    assert obstacles == [None] and used == {"_capture": 1, "replay": 1} and loss.isfinite()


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
    assert used["replay"] > used["_capture"] > 0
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
    assert used == ONE_GRAPH


def test_replays_draw_afresh_and_follow_a_new_seed(used):
    layer, x = WindowNorm2d(8).to(DEVICE), torch.randn(4, 8, 9, 9).to(DEVICE)
    replayer = graphs.Replayer(DEVICE)

    @torch.no_grad()
    def passes():
        seed_layers(layer, 0)
        return torch.stack([replayer.run(layer, x).cpu() for _ in range(8)])

    first = passes()
    assert len(first.unique(dim=0)) == 8
    assert torch.equal(passes(), first) and used["replay"] == 13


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
    ],
)
def test_the_trace_finds_what_a_graph_would_not_repeat(run, obstacles, name, reason):
    run("method=fedavg", f"method._target_=devices.uncapturable.{name}", "rounds=1")
    assert reason in obstacles[0]


def test_a_users_method_runs_eagerly_until_they_ask_for_a_graph(run, used, caplog):
    keys = "method=fedavg", "model.args.widths=[8]"
    eager = run(*keys, "method._target_=devices.uncapturable.Ramps", "train.graph=auto")
    (line,) = warnings_in(caplog)
    assert "train.graph=true" in line and not used
    assert_same(eager, run(*keys, "method._target_=devices.uncapturable.RampsInPlace"))
    assert used == ONE_GRAPH


def test_a_users_model_runs_eagerly(run, used, caplog):
    run("method=fedavg", "rounds=1", "train.graph=auto")
    assert len(warnings_in(caplog)) == 1 and not used


def test_a_built_in_method_is_captured_as_it_declares(run, used, monkeypatch):
    keys = "method=fedavg", "model.args.widths=[8]", "train.graph=auto"
    run(*keys)
    monkeypatch.setattr(Method, "capturable", False)
    run(*keys, "rounds=1")
    assert used == ONE_GRAPH


def test_an_older_pytorch_runs_eagerly(run, used, monkeypatch, caplog):
    monkeypatch.setattr("fedwin.clients.step.OLDEST_TORCH", "99.0")
    run("method=fedavg", "rounds=1")
    assert "PyTorch 99.0" in warnings_in(caplog)[0] and not used


def test_a_step_that_cannot_be_captured_goes_on_eagerly(run, caplog):
    keys = "method=fedavg", "method._target_=devices.uncapturable.Reads"
    assert_same(run(*keys), run(*keys, "train.graph=false"))
    (line,) = warnings_in(caplog)
    assert "its capture failed (" in line and "\n" not in line


def test_a_capture_that_fails_late_leaves_no_gradient_and_names_its_first_error(run, monkeypatch, caplog):
    step, calls = Optimisers.step, itertools.count()

    def failing(*args):
        if next(calls) == graphs.WARM_UP:
            try:
                raise RuntimeError("not permitted")
            finally:
                raise RuntimeError("a previous error during capture")
        step(*args)

    monkeypatch.setattr(Optimisers, "step", failing)
    assert_same(run("method=fedavg"), run("method=fedavg", "train.graph=false"))
    assert "its capture failed (RuntimeError: not permitted)" in caplog.text


def test_a_prediction_is_eager_and_gives_the_cpus_distances(run, used):
    folder = run("rounds=1", "train.graph=false")
    pixels = np.random.default_rng(0).integers(0, 255, (8, 16, 16, 3), np.uint8)
    on_gpu, on_cpu = (bundle_of(folder, name).outputs(pixels, 1) for name in ("auto", "cpu"))
    assert not used
    np.testing.assert_allclose(on_gpu.logits, on_cpu.logits, atol=1e-3)
    np.testing.assert_allclose(on_gpu.distances, on_cpu.distances, atol=1e-3)


def test_a_private_run_is_eager_and_does_not_warn(run, used, caplog):
    keys = "method=group_norm", "privacy.epsilon=8", "rounds=1", "train.graph=auto"
    assert all(tensor.isfinite().all() for tensor in weights_of(run(*keys)).values())
    assert not used and not warnings_in(caplog)


@only_simulated
def test_a_round_reads_one_value_and_sends_no_pixel_again(run, monkeypatch):
    loop, seen = training._loop, []

    def watched(*args, **keys):
        simulated_gpu.counts.clear()
        loss = loop(*args, **keys)
        seen.append(simulated_gpu.counts.copy())
        return loss

    monkeypatch.setattr(training, "_loop", watched)
    run()
    assert seen[-1]["reads"] == 1 and seen[-1]["bytes up"] < 3 * 16 * 16 * 3


@pytest.mark.skipif(SIMULATED, reason="the simulation counts reads instead")
def test_replayed_steps_never_wait(run, monkeypatch):
    step, calls = Step.__call__, itertools.count()

    def strict(*args):
        torch.cuda.set_sync_debug_mode("error" if next(calls) > graphs.WARM_UP else "default")
        try:
            return step(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Step, "__call__", strict)
    run("train.precision=auto")
    assert next(calls) == 8


def test_pixels_that_do_not_fit_are_read_batch_by_batch(run, monkeypatch):
    resident = run("method=fedavg", "pooled=true")
    monkeypatch.setattr(devices, "RESIDENT_SHARE", 0)
    assert devices.DeviceRows(np.zeros((2, 2)), DEVICE).tensor is None
    assert_same(resident, run("method=fedavg", "pooled=true"))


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
        run("method=fedavg", "rounds=3")
    assert "train.batch_size=4, data.image_size=16" in str(error.value) and "\n" not in str(error.value)
    assert_same(fedwin.run(resume=tmp_path / "0"), run("method=fedavg", "rounds=3"))


def test_a_study_that_lacks_memory_resumes(run, images, tmp_path, short_of_memory, capsys, monkeypatch):
    """Its runs stay in this process, where the memory runs out."""
    monkeypatch.setattr("fedwin.workflows.study.local_pool", lambda *_: nullcontext(Pool([Worker("cuda:0")])))
    keys = [key for key in KEYS if not key.startswith("held_out")]
    keys += [PLAIN, f"data.path={images}", "methods=[fedavg]", "seeds=[0]", f"out={tmp_path}/study"]
    assert study.main(keys) == 1
    assert "out of memory" in capsys.readouterr().err
    assert study.main([f"resume={tmp_path}/study", "resamples=100"]) == 0
    assert_same(RunFolder(tmp_path / "study/runs/fedavg/c/seed_0"), run("method=fedavg", "seed=0"))


@pytest.mark.parametrize("method", slow_but(["probe", "fedwin_plus"], "probe"))
def test_probes_are_the_cpus_in_float32(run, backbone, method):
    keys = [f"method={method}", f"probe.model={backbone}", RESIDUAL, "data.val_fraction=0.4"]
    on_gpu, on_cpu = (
        run(*keys, f"device={device}", f"data.cache={backbone.parent / method / device}")
        for device in ("auto", "cpu")
    )
    pixels = np.random.default_rng(0).integers(0, 256, (3, 28, 28, 3), np.uint8)
    first, second = (bundle_of(folder, "cpu").probabilities(pixels) for folder in (on_gpu, on_cpu))
    assert first == pytest.approx(second, abs=0.02)
