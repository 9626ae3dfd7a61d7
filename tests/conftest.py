import os
from pathlib import Path

import pytest
import torch

import fedwin  # noqa: F401  (switches off Flower's and Ray's calls home)

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep decoded images out of the user's own cache."""
    os.environ["FEDWIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    """`real_data("wbc")` is the folder of those real images; the test skips where they are absent."""

    def find(name):
        if not (SHARED_DATA / name).is_dir():
            pytest.skip(f"the real images ../shared/data/{name} are not beside this checkout")
        return SHARED_DATA / name

    return find
