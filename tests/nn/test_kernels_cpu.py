"""The Numba kernels against the plain-PyTorch layers in float64."""

import copy
import multiprocessing
import random
import subprocess
import sys

import pytest
import torch
from nn.layer_cases import (
    HARD_MAPS,
    assert_agrees,
    conditioned_layer,
    maps,
    run_layer,
    run_views,
    window_layer,
)

from fedwin.nn import (
    Conditioning,
    Window,
    WindowNorm2d,
    kernels,
    record_conditioning,
    set_view,
    use_reference,
)
from fedwin.nn.kernels import cpu, vectors

WINDOWS = [Window(), Window("block", alpha=1.0), Window(ratio=0.3, mix=False), None]


def random_shape(seed):
    rng = random.Random(seed)
    return rng.randint(1, 5), rng.choice([8, 9, 13, 16, 24, 31, 67]), rng.randint(2, 19), rng.randint(2, 19)


def test_the_kernels_are_the_default_path_and_give_way():
    x = maps((2, 8, 4, 4)).requires_grad_()
    assert "_PerImage" in WindowNorm2d(8)(x).grad_fn.name()
    with use_reference():
        assert "_PerImage" not in WindowNorm2d(8)(x).grad_fn.name()
    for other in (x.double(), x.bfloat16(), x[:, :7], x[:0], x.to("meta")):
        assert not kernels.on_numba(other)


@pytest.mark.parametrize("seed", range(24))
def test_win_on_random_shapes(seed):
    shape = random_shape(seed)
    assert_agrees(run_layer, window_layer(shape[1], WINDOWS[seed % 4]), maps(shape))


@pytest.mark.parametrize("seed", range(48))
def test_both_views_on_random_shapes(seed):
    rng = random.Random(seed)
    images, channels, height, width = random_shape(seed)
    conditioning = Conditioning(*(rng.random() < 0.7 for _ in range(3)), bank_noise=rng.choice([0, 1.5]))
    bank = [None, (1, 2), (1, 2), (3, 2), (1, 4), (3, 4)][seed % 6]
    layer = conditioned_layer(channels, bank, window=rng.choice(WINDOWS), conditioning=conditioning)
    shared = rng.random() < 0.5
    x = maps((images if shared else 2 * images, channels, height, width))
    assert_agrees(lambda layer, x: run_views(layer, x, shared), layer, x)


@pytest.mark.parametrize("case", HARD_MAPS)
def test_hard_maps(case):
    x = HARD_MAPS[case]((4, 11, 9, 7))
    tolerance = 2e-3 if case == "large mean" else 1e-4
    assert_agrees(run_layer, window_layer(11, Window(alpha=1.0)), x)
    assert_agrees(run_views, conditioned_layer(11, (1, 2), around=x), x, tolerance)


def test_a_large_map_keeps_its_precision():
    assert_agrees(run_layer, window_layer(8, Window()), maps((1, 8, 300, 301)) + 1000)


@pytest.mark.parametrize("bank", [(1, 2), (3, 4), None])
def test_prediction_and_its_record(bank):
    def predict(layer, x):
        set_view(layer, "unseen")
        with record_conditioning(layer) as seen:
            y = layer.eval()(x)
        return y, *seen[""]

    assert_agrees(predict, conditioned_layer(12, bank), maps((3, 12, 5, 6)))


def test_the_output_keeps_the_inputs_layout():
    x = torch.randn(2, 8, 3, 3)
    assert WindowNorm2d(8)(x).is_contiguous()
    assert WindowNorm2d(8)(maps(x.shape)).is_contiguous(memory_format=torch.channels_last)


def test_nan_stays_in_its_own_map():
    x = maps((2, 9, 4, 4))
    x[1, 8, 0, 0] = float("nan")
    spoilt = WindowNorm2d(9)(x).isnan().flatten(2).any(2)
    assert spoilt.nonzero().tolist() == [[1, 8]]


def outputs_and_gradient(count):
    torch.set_num_threads(count)
    torch.manual_seed(0)
    x = torch.randn(6, 6, 5, 16).permute(0, 3, 1, 2).requires_grad_()
    y = WindowNorm2d(16)(x)
    return y.detach().numpy(), torch.autograd.grad(y, x, y)[0].numpy()


@pytest.fixture
def always_threaded(monkeypatch):
    monkeypatch.setattr(cpu, "VALUES_PER_THREAD", 1)
    yield
    torch.set_num_threads(1)


@pytest.mark.skipif(sys.platform != "linux", reason="torch may not be linked to GNU OpenMP here")
def test_every_image_is_given_out_once_inside_torchs_pool(always_threaded):
    ranges = []

    def kernel(start, stop):
        ranges.append((start, stop))

    kernel.overloads = ["compiled"]
    torch.set_num_threads(2)
    cpu.over_images(kernel, 5, 100)
    assert sorted(ranges) == [(0, 2), (2, 5)]


def test_threads_change_no_bit(always_threaded):
    layer, x = conditioned_layer(16, None), maps((6, 16, 6, 5))
    results = []
    for count in (1, 2):
        window = outputs_and_gradient(count)
        leaf = x.clone().requires_grad_()
        y = run_views(copy.deepcopy(layer), leaf)[0]
        results.append([*map(torch.from_numpy, window), y, torch.autograd.grad(y, leaf, y)[0]])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
def test_a_forked_worker_runs_after_its_parent_used_threads(always_threaded):
    outputs_and_gradient(1)
    expected = outputs_and_gradient(2)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    worker = context.Process(target=lambda: results.put(outputs_and_gradient(2)), daemon=True)
    worker.start()
    torch.testing.assert_close(results.get(timeout=60), expected, rtol=0, atol=0)
    worker.join()


def test_a_fresh_process_imports_little_reads_the_cache_and_starts_no_thread():
    outputs_and_gradient(1)
    script = """
import os, sys, torch, fedwin.nn
assert not {"flwr", "timm", "torchvision", "numba", "triton"} & set(sys.modules)
from fedwin.nn.kernels import cpu_sweeps
import scipy.linalg  # Numba loads it, and its BLAS starts idle threads
count = lambda: len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0
torch.set_num_threads(1)
before = count()
fedwin.nn.WindowNorm2d(16)(torch.randn(8, 16, 128, 128))
assert count() == before
assert cpu_sweeps.normalise_each.stats.cache_hits and not cpu_sweeps.normalise_each.stats.cache_misses
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


def test_a_kernel_with_nowhere_to_cache_still_runs():
    scope = {}
    exec("def double(value): return 2 * value", scope)
    assert vectors.kernel(scope["double"])(21) == 42
