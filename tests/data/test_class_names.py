"""What a class's name says of health and of sides."""

import pytest

from fedwin.clients.batches import _SIDE
from fedwin.data import default_positive


@pytest.mark.parametrize(
    "classes",
    [
        "benign normal_tissue",
        "benign non-tumor",
        "benign NoLesion",
        "benign nevus",
        "control healthy_control",
        "negative NILM",
        "normal tumour_free",
        "normal healthy",
    ],
)
def test_neither_of_two_healthy_names_is_positive(classes):
    assert default_positive(classes.split()) is None


@pytest.mark.parametrize(
    "classes",
    ["abnormal normal", "not_normal normal", "unhealthy healthy", "nodule benign", "non-healthy healthy"],
)
def test_the_name_beside_a_healthy_one_is_positive(classes):
    assert default_positive(classes.split()) == classes.split()[0]


def test_names_of_sides():
    assert all(map(_SIDE.search, ["RUL", "lll_nodule", "LBBB", "LV", "Niere_links", "rein droit", "左眼"]))
    assert not any(map(_SIDE.search, ["normal", "glaucoma", "ALL", "bright", "pull", "lymphocyte"]))
