"""The frozen network's pass as a GPU makes it, in float16, which a CPU can emulate."""

import numpy as np
import pytest
import torch

import fedwin
from fedwin.configs.data_schema import DataConfig
from fedwin.data import open_federation
from fedwin.probes.features import Features


@pytest.fixture
def bundle(probed):
    return fedwin.load(probed().bundle, device="cpu")


def test_half_precision_is_close_and_never_reaches_a_cpus_run(bundle, images, tmp_path):
    data = DataConfig(path=str(images), cache=str(tmp_path))
    site = open_federation(data, seed=0, num_clients=None, held_out=[]).train["a"]
    network, rows = bundle.probed.backbone, np.arange(40)
    half, whole = (
        next(Features(site, bundle.plan, lambda: network, on_gpu).chunks(rows))[1] for on_gpu in (True, False)
    )
    assert 1e-5 < ((half - whole).norm(dim=1) / whole.norm(dim=1)).max() < 0.01


@torch.no_grad()
def test_an_image_that_overflows_gets_float32_and_changes_no_other(bundle):
    network = bundle.probed.backbone
    images = torch.rand(2, 3, 28, 28, generator=torch.Generator().manual_seed(0))
    before = network.in_half(images)
    images[1] *= 1e6
    after = network.in_half(images)
    assert torch.equal(after[0], before[0])
    assert after[1].isfinite().all() and torch.equal(after[1], network(images)[1])
