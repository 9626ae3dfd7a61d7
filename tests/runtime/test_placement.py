import os

import pytest
import torch

from fedwin.errors import UserError
from fedwin.runtime.local import placement
from fedwin.runtime.local.placement import place, usable_cores


@pytest.mark.parametrize(
    ("gpus", "device", "workers", "threads", "jobs", "expected"),
    [
        (0, "auto", "auto", 1, 70, ["cpu"] * 8),
        (0, "auto", "auto", 3, 70, ["cpu"] * 2),
        (0, "auto", "auto", 16, 70, ["cpu"]),
        (0, "cpu", "auto", 1, 3, ["cpu"] * 3),
        (0, "cpu", 12, 1, 70, ["cpu"] * 12),
        (0, "cpu", 12, 1, 1, ["cpu"]),
        (3, "auto", "auto", 1, 70, ["cuda:0", "cuda:1", "cuda:2"] * 8),
        (1, "auto", "auto", 1, 7, ["cuda:0"] * 7),
        (3, "cuda", "auto", 1, 2, ["cuda:0", "cuda:1"]),
        (2, "cuda", 5, 1, 70, ["cuda:0", "cuda:1", "cuda:0", "cuda:1", "cuda:0"]),
        (3, "cuda:1", "auto", 1, 70, ["cuda:1"] * 8),
        (3, "cuda:1", 2, 1, 70, ["cuda:1"] * 2),
        (3, "cpu", "auto", 2, 70, ["cpu"] * 4),
    ],
)
def test_workers_on_eight_cores_and_declared_gpus(
    monkeypatch, gpus, device, workers, threads, jobs, expected
):
    monkeypatch.setattr(placement, "usable_cores", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert place(device, workers, threads, jobs) == expected


def test_a_gpu_that_is_absent_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UserError, match="sees 2 CUDA devices"):
        place("cuda:2", "auto", 1, 7)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_cores_follow_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
