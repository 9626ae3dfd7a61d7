"""Groups, files, interpolation and Hydra's flags."""

import dataclasses
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwin import __main__
from fedwin.cli import run_command
from fedwin.clients.policy import read_policy
from fedwin.configs.command_schema import ExportConfig, StudyConfig
from fedwin.configs.compose import compose, compose_values, read_arguments
from fedwin.configs.plan import Plan
from fedwin.configs.resume import compose_study
from fedwin.configs.schema import MethodConfig, RunConfig
from fedwin.errors import UserError
from fedwin.trees import to_yaml

BOMB = "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else '1'] * 10)}]\n" for n in range(10))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def jobs(line):
    """The configurations with which a command line would run."""
    seen = []
    assert run_command(RunConfig, seen.append, "", line.split()) == 0
    return seen


def test_the_schema_and_the_command_have_the_same_defaults():
    assert compose(RunConfig) == RunConfig()
    assert compose(RunConfig, ["method=win"]).method == MethodConfig(name="win")


@pytest.mark.parametrize("name", ["win", "fedprox", "scaffold"])
def test_a_method_that_is_only_named_gets_its_own_preset(name):
    write("f.yaml", f"method: {{name: {name}}}")
    chosen = compose(RunConfig, [f"method={name}"])
    assert compose(RunConfig, [f"method.name={name}"]) == compose(RunConfig, ["config=f.yaml"]) == chosen


def test_a_chosen_preset_outranks_that_of_the_name():
    write("f.yaml", "defaults: [{method: win_win_early}]\nmethod: {name: win}")
    assert compose(RunConfig, ["config=f.yaml"]).method.keep_last == 3
    assert compose(RunConfig, ["method=fedwin", "method.name=win"]).method.keep_last == 3


def test_a_file_wins_over_a_chosen_group_in_a_run_and_a_study():
    write("f.yaml", "data: {path: images, fit: crop}\nmodel: {args: {widths: [8, 8]}}")
    keys = ["config=f.yaml", "data=fundus", "model=small"]
    for config in (compose(RunConfig, keys), compose_study(StudyConfig, read_arguments(StudyConfig, keys))):
        assert (config.data.path, config.data.fit, config.data.trim_border) == ("images", "crop", True)
        assert config.model.args == {"widths": [8, 8]}


def test_a_group_changes_what_a_stored_run_left_at_the_default():
    write("f.yaml", to_yaml(compose(RunConfig, ["data.path=images", "data.fit=crop"])))
    data = compose(RunConfig, ["config=f.yaml", "data=fundus"]).data
    assert (data.path, data.fit, data.image_size) == ("images", "crop", 128)


def test_an_exponent_is_a_number_unless_the_key_takes_text():
    write("f.yaml", "train: {lr: 1e-3, milestones: [5e-1]}\nmethod: {args: {mu: 1e-2}}\nheld_out: [2E1]")
    config = compose(RunConfig, ["config=f.yaml"])
    assert (config.train.lr, config.train.milestones, config.method.args["mu"]) == (0.001, [0.5], 0.01)
    assert config.held_out == ["2E1"]


def test_an_own_group_file_comes_before_the_built_in_one():
    write("own/method/fedwin.yaml", "keep_last: 3")
    assert compose(RunConfig, ["config_dir=own", "method=fedwin"]).method.keep_last == 3


def test_interpolation_sees_the_final_values(monkeypatch):
    monkeypatch.setenv("IMAGES", "/images")
    write(
        "own/experiment/e.yaml", "# @package _global_\nrounds: 4\nmethod:\n  episodes:\n    every: ${rounds}"
    )
    write("f.yaml", "data:\n  cache: cache_${seed}\n  path: ${oc.env:IMAGES}")
    [config] = jobs(
        "-cd own +experiment=e config=f.yaml rounds=8 seed=3 out=runs/seed_${seed} threads=${seed}"
    )
    assert (config.method.episodes.every, config.threads) == (8, 3)
    assert (config.data.cache, config.data.path, config.out) == ("cache_3", "/images", "runs/seed_3")


@settings(derandomize=True, database=None, deadline=None, max_examples=12)
@given(st.lists(st.sampled_from(["${", "}", "\\", "seed", "oc.env:HOME", "'", "\udcff"])).map("".join))
def test_settings_from_a_stored_run_or_a_server_are_never_resolved(text):
    texts = [text, "${seed}", "\\${seed}\\"]
    assert compose_values(RunConfig, {}, {"held_out": texts}).held_out == texts
    assert Plan.from_dict({"model": {"args": {"x": texts}}}, "a server").model.args == {"x": texts}


def test_a_named_config_with_a_defaults_list():
    write("own/shared.yaml", "rounds: 5\nseed: 5")
    write("own/a.yaml", "defaults: [shared, model: resnet18, override /method: dcn]\nseed: 6\ntrain: {lr: 1}")
    write("own/b.yaml", "defaults: [_self_, model: resnet18]\ntrain: {lr: 1}")
    [a] = jobs("--config-dir own --config-name a")
    assert (a.rounds, a.seed, a.model.name, a.method.name, a.train.lr) == (5, 6, "resnet18", "dcn", 1)
    assert jobs("config=own/a.yaml model=resnet50")[0].model.name == "resnet50"
    assert jobs("-cd own -cn b")[0].train.lr == 0.001
    study = compose_study(StudyConfig, {"config": "own/a.yaml"})
    assert (study.rounds, study.model.name) == (5, "resnet18")


def test_a_key_of_a_group_can_be_removed():
    assert compose(RunConfig, ["model=resnet18", "~train.lr"]).train.lr == RunConfig().train.lr


def test_multirun_runs_every_combination_in_a_folder_of_its_own(capsys):
    found = [(c.seed, c.method.name, c.out) for c in jobs("--multirun seed=range(2) method=glob(ibn*) out=s")]
    assert found == [(0, "ibn_a", "s/0"), (0, "ibn_b", "s/1"), (1, "ibn_a", "s/2"), (1, "ibn_b", "s/3")]
    found = [(c.held_out, c.out) for c in jobs("-m held_out=[a,b],[c] out=${held_out.0}")]
    assert found == [(["a", "b"], "a"), (["c"], "c")]
    seen = []
    run_command(ExportConfig, seen.append, "", ["-m", "bundle=a,b"])
    assert [config.out for config in seen] == ["model_0.onnx", "model_1.onnx"]
    assert run_command(RunConfig, pytest.fail, "", ["-m", "rounds=1,0"]) == 1
    assert "rounds=0 must be at least 1" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["--cfg job rounds=3", "--cfg rounds=3", "rounds=3 --cfg --resolve"])
def test_cfg_prints_and_runs_nothing(line, capsys):
    assert jobs(line) == []
    assert yaml.safe_load(capsys.readouterr().out) == dataclasses.asdict(RunConfig(rounds=3))


@pytest.mark.parametrize("command", __main__.COMMANDS)
def test_every_command_has_help(command, capsys):
    assert __main__.main([command, "--help"]) == 0
    assert "Keys and their defaults" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# @package _global_\nruonds: 3", "ruonds is not a key; did you mean rounds?"),
        ("# @package _global_\ndata:\n  path: ???", "data.path: Missing mandatory value"),
        ("# @package _global_\nrounds: ${train.epoch}", "rounds: Interpolation key 'train.epoch' not found"),
        ("defaults: [absent]", "absent"),
        ("seed: 1\nseed: 2", "e.yaml is not valid YAML: the key seed is given twice"),
        (BOMB, "e.yaml is not valid YAML: its aliases stand for too many values"),
        ("rounds: " + "[" * 2000 + "]" * 2000, "e.yaml nests more than 20 levels"),
        ("rounds: &a [*a]", "e.yaml nests more than 20 levels"),
    ],
    ids=lambda text: text[:30],
)
@pytest.mark.parametrize("keys", [["config=own/experiment/e.yaml"], ["config_dir=own", "experiment=e"]])
def test_a_faulty_file_is_refused_by_name(keys, text, message):
    write("own/experiment/e.yaml", text)
    with pytest.raises(UserError) as raised:
        compose(RunConfig, keys)
    assert message in str(raised.value)


def test_a_policy_with_an_alias_bomb_is_refused():
    with pytest.raises(UserError, match=r"policy\.yaml .* too many values"):
        read_policy(f"format: 1\n{BOMB}min_images: *a9".encode())


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("f.yaml", "simulate config=f.yaml"),
        ("bundle.json", "predict bundle=. images=."),
        ("study.json", "study resume=."),
    ],
)
def test_a_huge_file_of_settings_is_refused_unread(name, line, capsys):
    with Path(name).open("wb") as file:
        file.truncate(2**32)
    assert __main__.main(line.split()) == 1
    assert f"{name}: it is over" in capsys.readouterr().err


def test_the_optuna_example_scores_on_training_sites(tiny):
    from examples.tune import tune

    study = tune(*tiny, "method=fedavg", "rounds=1", trials=2)
    runs = {
        yaml.safe_load((run / "config.yaml").read_text())["train"]["lr"]: json.loads(
            (run / "summary.json").read_text()
        )
        for run in Path("runs").iterdir()
    }
    assert len(runs) == 2
    for trial in study.trials:
        scores = [
            site["score"] for site in runs[trial.params["lr"]]["sites"].values() if site["role"] == "train"
        ]
        assert trial.value == pytest.approx(sum(scores) / len(scores))
