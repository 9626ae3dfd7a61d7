import dataclasses
import json
import re

import pytest

from fedwin import __main__, simulate
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.resume import compose_run
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.migrations import STORED_ONLY
from fedwin.store.run_folder import Roster, RunFolder
from fedwin.trees import flatten, merged, nested, to_yaml


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("round=3", "round is not a key; did you mean rounds?"),
        ("train.lrr=1", "did you mean train.lr?"),
        ("rounds=0", "rounds=0 must be at least 1"),
        ("rounds=many", "rounds='many' must be a whole number"),
        ("rounds=true", "rounds=True must be a whole number"),
        ("data.label_map=[a]", "data.label_map=['a'] must be a group of keys"),
        ("rounds=2.5", "rounds=2.5 must be a whole number"),
        ("train.lr=nan", "train.lr=nan must be a finite number"),
        ("objective=jsd", "method.objective='jsd' must be 'win' or 'win_win'"),
        ("method=fedwim", "method=fedwim does not exist. Choose from"),
        ("device=gpu", "device='gpu' must be auto, cpu, cuda"),
        ("workers=0", "workers=0 must be auto or at least 1"),
        ("seed=1,2", "use fedwin.study"),
        ("model.pretrained=true", "model=small has no published weights"),
        ("model.args.depth=3", "unexpected keyword argument 'depth'"),
        ("model._target_=no.such.Net", "model._target_=no.such.Net cannot be imported"),
        ("method._target_=pathlib.Path", "must subclass fedwin.methods.Method"),
        ("data.image_size=8 method=win", "1 x 1 map"),
        ("method=fedprox method.args.mu=-1", "method.args.mu=-1: Input should be greater than or equal to 0"),
        ("verbose", "verbose is not of the form key=value"),
    ],
)
def test_a_mistake_ends_in_one_message_and_leaves_no_folder(tiny, argument, message, tmp_path, capsys):
    assert simulate.main([*tiny, *argument.split(), f"out={tmp_path / 'run'}"]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_all_mistakes_are_named_at_once():
    with pytest.raises(UserError, match=r"(?s)rounds=0.*train\.epochs=0.*threads=0"):
        compose(RunConfig, ["threads=0", "train.epochs=0", "rounds=0"])


def test_text_stays_as_typed():
    config = compose(
        RunConfig, ["data.path=C:\\Bilder (neu), ${x}", "held_out=[007, St Mary's, 'a,b', null]", "out=1e3"]
    )
    assert config.data.path == "C:\\Bilder (neu), ${x}"
    assert config.held_out == ["007", "St Mary's", "a,b", "null"]
    assert config.out == "1e3"
    assert compose(RunConfig, ["held_out=north"]).held_out == ["north"]


def test_a_key_beats_a_file_which_beats_a_group(tmp_path):
    assert compose(RunConfig, ["model=resnet18"]).train.optimizer == "adamw"
    stored = compose(RunConfig, ["model=resnet18", "train.lr=1e-5", "rounds=3", "method=fedprox"])
    (tmp_path / "config.yaml").write_text(to_yaml(stored))
    assert compose(RunConfig, [f"config={tmp_path / 'config.yaml'}"]) == stored
    changed = compose(RunConfig, ["rounds=4", "method=dcn", f"config={tmp_path / 'config.yaml'}"])
    assert (changed.rounds, changed.train.lr, changed.method.name, changed.method.args) == (
        4,
        1e-5,
        "dcn",
        {},
    )


def test_own_groups_come_from_config_dir(tmp_path):
    (tmp_path / "method").mkdir()
    (tmp_path / "method" / "blocks.yaml").write_text("defaults: [fedwin, _self_]\nwindow: {region: block}\n")
    method = compose(RunConfig, [f"config_dir={tmp_path}", "method=blocks"]).method
    assert (method.name, method.keep_last, method.window.region) == ("fedwin", 3, "block")


def test_the_plan_leaves_paths_and_targets_at_home():
    keys = [
        "data.path=/secret/images",
        "model=resnet18",
        "model.pretrained=/secret/w.pth",
        "method._target_=own.Method",
    ]
    text = Plan.of(compose(RunConfig, keys), ["a", "b"]).to_json()
    assert "secret" not in text
    assert Plan.from_dict(json.loads(text), "a test").method._target_ is None


def test_help(capsys):
    assert __main__.main(["simulate", "--help"]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("num_clients=7", "fedavg", "resnet18", "--help-all"))
    assert 10 <= len(re.findall(r"(?m)^  [\w.]+: ", shown)) <= 15 and "batch_size" not in shown
    assert __main__.main(["simulate", "--help-all"]) == 0
    assert "train.batch_size: 16" in capsys.readouterr().out
    assert __main__.main(["simulat"]) == 1


def test_segmentation_has_its_own_fedwin_settings_and_no_other_method_gets_them():
    def settings(*keys):
        method = compose(RunConfig, keys).method
        return method.early_win, method.dcn.start_weight, method.episodes.shift

    assert settings() == settings("model=resnet18") == (False, 0.8, "spread")
    assert settings("task=segmentation") == (True, 0.2, "fixed")
    assert settings("task=segmentation", "method=fedwin") == (True, 0.2, "fixed")
    assert settings("task=segmentation", "method.early_win=false") == (False, 0.2, "fixed")
    assert settings("task=segmentation", "method=dcn") == (False, 0.5, "fixed")


@pytest.mark.parametrize("key", STORED_ONLY)
def test_only_a_stored_run_can_set_a_key_that_repeats_an_old_release(key, tmp_path, capsys):
    defaults, file = flatten(dataclasses.asdict(RunConfig())), tmp_path / "f.yaml"
    other = nested({key: not defaults[key]})
    file.write_text(to_yaml(other))
    for argument in (f"{key}={defaults[key]}", f"config={file}"):
        with pytest.raises(UserError, match=f"{key} can no longer be set"):
            compose(RunConfig, [argument])
    file.write_text(to_yaml(merged(nested(defaults), other)))
    assert flatten(dataclasses.asdict(compose(RunConfig, [f"config={file}"])))[key] is not defaults[key]
    assert simulate.main(["--help-all"]) == 0 and key not in capsys.readouterr().out


@pytest.mark.parametrize("key", ["method.args.penalty", "model.args.width", "data.label_map.a"])
def test_a_resumed_run_refuses_a_key_that_it_did_not_have(key, tmp_path):
    RunFolder(tmp_path).start(compose(RunConfig, ["method=fedavg"]), Roster({}, [], simulated=True))
    free = {"resume": str(tmp_path), "workers": 2, "data.image_root": "moved"}
    assert compose_run(RunConfig, free).workers == 2
    with pytest.raises(UserError, match=f"{key} was not set, and cannot become 3"):
        compose_run(RunConfig, free | {key: 3})
