import pytest
from private_node import KEYS, Node
from support import write_sites

from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig


@pytest.fixture(scope="session")
def plan():
    return Plan.of(compose(RunConfig, KEYS), ["ill", "well"])


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("images"), {"a": {"ill": 10, "well": 10}}) / "a"


@pytest.fixture(scope="session")
def patients(tmp_path_factory):
    """A manifest: `big` has 9 training images, six more patients have 2, and 1 image has no patient.

    The manifest has 12 images validate, but one of them is big's, and so trains.
    """
    root = write_sites(tmp_path_factory.mktemp("patients"), {"a": {"ill": 17, "well": 17}}, seed=1) / "a"
    names = ["big"] * 8 + ["BIG"] + [f"p{n // 2}" for n in range(12)] + [""]
    names += ["big", *(f"v{n}" for n in range(11))]
    rows = (
        f"{label}/scan{n // 2}.png,{label},{name},{'train' if n < 22 else 'val'}\n"
        for n, (name, label) in enumerate(zip(names, ["ill", "well"] * 17, strict=True))
    )
    (root / "manifest.csv").write_text("path,label,patient,split\n" + "".join(rows))
    return root


@pytest.fixture
def node(tmp_path, images, plan):
    return Node(tmp_path / "site", images, plan)
