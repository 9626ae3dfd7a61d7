import json

import pytest

from fedwin import simulate
from fedwin.configs.command_schema import ServeConfig, StudyConfig
from fedwin.configs.compose import read_arguments
from fedwin.configs.plan import Plan
from fedwin.configs.resume import compose_run, compose_served, compose_study
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.probes.model import input_steps
from fedwin.workflows.study.design import arm_configs


def config(*keys):
    return compose_run(RunConfig, read_arguments(RunConfig, keys))


@pytest.mark.parametrize(
    ("keys", "method", "probes"),
    [
        ("", "fedwin_plus", True),
        ("method.episodes.every=7 rounds=3", "fedwin_plus", True),
        ("privacy.epsilon=2", "probe", True),
        ("method=fedavg", "fedavg", False),
        ("method=fedwin", "fedwin", False),
        ("method.name=fedwin", "fedwin", False),
        ("model=small", "fedwin", False),
        ("model.name=resnet18", "fedwin", False),
        ("probe.enabled=false", "fedwin", False),
        ("task=segmentation", "fedwin", False),
        ("data.volumes.enabled=true", "fedwin", False),
        ("data.path=null", "fedwin", False),
        ("method=fedavg probe.enabled=true", "fedavg", True),
    ],
)
def test_only_real_flat_images_with_no_method_or_model_get_probes_unasked(images, keys, method, probes):
    found = config(f"data.path={images}", *keys.split())
    assert (found.method.name, found.probe.enabled) == (method, probes)


def test_fedwin_plus_trains_fedwins_own_network(images):
    plus, alone = config(f"data.path={images}"), config(f"data.path={images}", "method=fedwin")
    assert vars(plus.method) == vars(alone.method) | {"name": "fedwin_plus"} and plus.train == alone.train


def test_a_server_knows_its_default_settings_offline_and_they_name_no_place():
    plan = Plan.of(compose_served(ServeConfig, {"dry_run": True}))
    sent = json.loads(plan.to_json())["probe"]
    assert (sent["model"], sent["image_size"], sent["pretrained"]) == ("facebook/dinov2-small", 224, None)
    assert Plan.from_dict(plan.to_dict(), "the server").digest() == plan.digest()
    with pytest.raises(UserError, match=r"probe\.pretrained may only be set on this machine"):
        Plan.from_dict(plan.to_dict() | {"probe": sent | {"pretrained": "weights.pth"}}, "the server")


@pytest.mark.parametrize("strict", ["true", "false"])
def test_a_site_reads_images_for_the_probes_as_the_servers_bundle_does(strict):
    plan = Plan.of(config("method=probe", f"data.strict={strict}"))
    assert input_steps(Plan.from_dict(plan.to_dict(), "the server")) == input_steps(plan)


def test_in_a_study_and_from_a_stored_file_a_named_method_gets_no_probes(probed, backbone):
    keys = ["methods=[fedavg,probe,variant]", "variants.variant=objective=win", f"probe.model={backbone}"]
    arms = arm_configs(compose_study(StudyConfig, read_arguments(StudyConfig, keys)))
    assert [arm[""].probe.enabled for arm in arms.values()] == [False, True, False]
    assert str(backbone.parent) not in "".join(Plan.of(arm[""]).to_json() for arm in arms.values())
    stored = f"config={probed().folder / 'config.yaml'}"
    assert config(stored).probe.enabled and not config(stored, "method=fedavg").probe.enabled


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("method=fedavg probe.image_size=112", "Add probe.enabled=true"),
        ("method=probe probe.enabled=false", "method=fedwin has no probes"),
        ("method=probe task=segmentation", "neither masks nor volumes"),
        ("probe.model=small", "probe.model=small has no published weights"),
        ("probe.model=./no/such/folder", "probe.model=./no/such/folder: there is no such folder"),
    ],
)
def test_a_mistake_names_its_key(images, keys, message):
    with pytest.raises(UserError, match=message):
        config(f"data.path={images}", *keys.split())


def test_offline_a_run_says_what_it_fetches_and_names_the_two_ways_on(images, tmp_path, capsys):
    assert simulate.main([f"data.path={images}", f"out={tmp_path / 'run'}"]) == 1
    said = capsys.readouterr().err
    assert said.count("Fetching the weights of facebook/dinov2-small from huggingface.co") == 1
    assert "probe.model=FOLDER" in said and "method=fedwin" in said and not (tmp_path / "run").exists()
