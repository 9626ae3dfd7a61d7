import os

import joblib
import pytest
import torch

from fedwin.devices import OutOfMemory, short_of_memory
from fedwin.errors import UserError
from fedwin.models import running
from fedwin.runtime.simulation import place


@pytest.fixture
def cards(monkeypatch):
    """`cards(3, broken=[...])` declares three GPUs, and gives the list of those that have been tried."""
    tried = []

    def declare(count, broken=()):
        def ones(size, device):
            tried.append(device)
            if device in broken:
                raise RuntimeError("CUDA error: no kernel image is available\nFor debugging consider more.")
            return torch.zeros(size)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch, "ones", ones)
        return tried

    running._works.cache_clear()
    yield declare
    running._works.cache_clear()


@pytest.mark.parametrize(
    ("gpus", "device", "workers", "threads", "jobs", "expected"),
    [
        (0, "auto", "auto", 1, 70, ["cpu"] * 8),
        (0, "auto", "auto", 3, 70, ["cpu"] * 2),
        (0, "auto", "auto", 16, 70, ["cpu"]),
        (0, "cpu", "auto", 1, 3, ["cpu"] * 3),
        (0, "cpu", 12, 1, 70, ["cpu"] * 12),
        (0, "cpu", 12, 1, 1, ["cpu"]),
        (0, "cpu", "auto", 1, 0, []),
        (3, "auto", "auto", 1, 70, ["cuda:0", "cuda:1", "cuda:2"]),
        (3, "auto", 1, 1, 70, ["cuda:0"]),
        (1, "auto", "auto", 1, 7, ["cuda:0"]),
        (3, "cuda", "auto", 1, 2, ["cuda:0", "cuda:1"]),
        (2, "cuda", 5, 1, 70, ["cuda:0", "cuda:1"]),
        (3, "cuda:1", "auto", 1, 70, ["cuda:1"]),
        (3, "cuda:1", 2, 1, 70, ["cuda:1"]),
        (3, "cpu", "auto", 2, 70, ["cpu"] * 4),
    ],
)
def test_workers_on_eight_cores_and_declared_gpus(
    monkeypatch, cards, gpus, device, workers, threads, jobs, expected
):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    cards(gpus)
    assert place(device, workers, threads, jobs) == expected


def test_auto_leaves_out_a_card_that_cannot_compute(cards):
    tried = cards(3, broken=["cuda:0"])
    assert running.pick_device("auto") == torch.device("cuda:1")
    assert tried == ["cuda:0", "cuda:1"]
    assert place("auto", "auto", 1, 7) == ["cuda:1", "cuda:2"]


def test_auto_falls_back_to_the_cpu_with_one_line(cards, caplog):
    cards(1, broken=["cuda:0"])
    assert running.pick_device("auto") == torch.device("cpu")
    assert place("auto", 2, 1, 7) == ["cpu", "cpu"]
    (line,) = caplog.messages
    assert "cuda:0 cannot compute (CUDA error: no kernel image is available)" in line and "\n" not in line


def test_cublas_has_its_own_error_for_a_full_card():
    with pytest.raises(OutOfMemory, match="ran out of memory here"), short_of_memory("here"):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    with pytest.raises(RuntimeError, match="NOT_SUPPORTED"), short_of_memory("here"):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")


def test_a_gpu_that_is_absent_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UserError, match="sees 2 CUDA devices"):
        place("cuda:2", "auto", 1, 7)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_cores_follow_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert place("cpu", "auto", 1, 7) == ["cpu"]
    finally:
        os.sched_setaffinity(0, allowed)
