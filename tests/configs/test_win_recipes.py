"""The facts that the WIN recipes take from the authors' program."""

import pytest

import fedwin
from fedwin.configs.compose import compose, group_options
from fedwin.configs.schema import RunConfig
from fedwin.nn import WindowNorm2d


@pytest.mark.parametrize("name", [name for name in group_options("experiment") if name.startswith("win")])
def test_consistency_weighs_three_tenths_of_its_sum_over_a_batch(name):
    config = compose(RunConfig, [f"experiment={name}", "data.path=x", "method=win_win"])
    assert config.method.consistency == pytest.approx(0.3 * config.train.batch_size)
    assert not config.method.affine
    assert name != "win_table4" or config.train.weight_decay == 5e-4


@pytest.mark.parametrize("method", ["win", "win_win", "instance_norm"])
def test_the_recipes_norms_have_no_scale_and_shift(method):
    for recipe, learnt in ((["experiment=win_table5", "data.path=x"], 0), ([], 2)):
        network = fedwin.network(*recipe, f"method={method}", "model=small")
        layers = (layer for layer in network.modules() if isinstance(layer, WindowNorm2d))
        assert {len(list(layer.parameters())) for layer in layers} == {learnt}
