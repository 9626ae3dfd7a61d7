import os
from pathlib import Path

import pytest
import torch

import fedwin  # noqa: F401  (switches off Flower's and Ray's calls home)

pytest_plugins = ["invented_studies"]

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep decoded images out of the user's own cache."""
    os.environ["FEDWIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))  # and the CA's passphrase


@pytest.fixture(scope="session")
def real_data():
    """`real_data("wbc")` is the folder of those real images; the test skips where they are absent."""

    def find(name):
        if not (SHARED_DATA / name).is_dir():
            pytest.skip(f"the real images ../shared/data/{name} are not beside this checkout")
        return SHARED_DATA / name

    return find


@pytest.fixture(scope="session")
def tiny():
    """Arguments for a synthetic run of about a second: three small training hospitals and one unseen."""
    return [
        "num_clients=3",
        "rounds=2",
        "workers=1",
        "device=cpu",
        "data.image_size=32",
        "data.val_fraction=0.4",
        "data.synthetic.unseen=1",
        "data.synthetic.min_images=30",
        "data.synthetic.max_images=36",
        "model.args.widths=[8,8,12]",
        "method.episodes.every=2",
        "method.episodes.steps=2",
    ]


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The folder of a tiny random DINOv2, for `probe.model=`. It has four blocks, and takes 28 px."""
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("weights") / "tiny-dino"
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "mlp_ratio": 2}
    Dinov2Model(Dinov2Config(**sizes, image_size=28, patch_size=7, initializer_range=0.2)).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(scope="session")
def simulate(tiny):
    """`simulate(out, "key=value", ...)` does a tiny run in this process and returns its `RunFolder`."""
    from fedwin.configs.compose import compose
    from fedwin.configs.schema import RunConfig
    from fedwin.workflows.run import run_simulation

    def run(out, *arguments):
        return run_simulation(compose(RunConfig, [*tiny, *arguments, f"out={out}"]), plots=False)

    return run
