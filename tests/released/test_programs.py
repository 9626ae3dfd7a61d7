import dataclasses
import importlib
import inspect
import json
import operator
import sys
from pathlib import Path

import pytest
import yaml

import fedwin
from fedwin import __main__
from fedwin.clients.policy import read_policy
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.configs.typed import flatten

API = json.loads((Path(__file__).parent / "e96c842" / "api.json").read_text())
SMALL = ["data.path=data", "held_out=[d]", "rounds=2", "data.image_size=32", "data.val_fraction=0.4"]
SMALL += ["workers=1", "device=cpu", "method=fedavg", "out=run"]
NEEDED = {
    "predict": {"bundle": "b", "images": "i"},
    "evaluate": {"bundle": "b", "data.path": "d"},
    "export": {"bundle": "b"},
    "provision": {"sites": ["a"], "host": "localhost"},
    "serve": {"kit": "k"},
    "node": {"kit": "k"},
}


def assert_calls_fit(target, parameters):
    """The shortest call, the longest by position and the longest by keyword."""
    signature = inspect.signature(target)
    old = [parameter.split() for parameter in parameters]
    positional = [name for name, kind, _ in old if kind.startswith("positional")]
    named = [(name, kind, need) for name, kind, need in old if not kind.startswith("var_")]
    assert list(signature.parameters)[: len(positional)] == positional
    signature.bind(*positional, **{name: 0 for name, kind, _ in named if kind == "keyword_only"})
    signature.bind(**{name: 0 for name, _, _ in named})
    signature.bind(**{name: 0 for name, _, need in named if need == "required"})
    kinds = {parameter.kind.name.lower() for parameter in signature.parameters.values()}
    assert {kind for _, kind, _ in old if kind.startswith("var_")} <= kinds


@pytest.mark.parametrize("module", sorted({name.split(":")[0] for name in API["names"]}))
def test_every_name_exists_and_its_calls_fit(module):
    for name, entry in API["names"].items():
        if name.startswith(f"{module}:"):
            target = operator.attrgetter(name.split(":")[1])(importlib.import_module(module))
            if entry.get("parameters") is not None:
                assert_calls_fit(target, entry["parameters"])
            if "fields" in entry:
                now = getattr(target, "_fields", None) or [field.name for field in dataclasses.fields(target)]
                assert set(entry["fields"]) <= set(now), name


@pytest.mark.parametrize("command", API["commands"])
def test_a_command_takes_every_key(command, capsys):
    keys = API["commands"][command]["keys"] | NEEDED.get(command, {})
    arguments = [f"{key}={json.dumps(value)}" for key, value in keys.items()]
    assert __main__.main([command, *arguments, "--cfg"]) == 0
    shown = flatten(yaml.safe_load(capsys.readouterr().out))
    assert {key: shown[key] for key in keys if keys[key] != {}} == {k: v for k, v in keys.items() if v != {}}


def test_every_group_option_alias_and_policy_key_is_accepted():
    for group, options in API["group_options"].items():
        for option in options:
            assert compose(RunConfig, [f"{group}={option}", "data.path=images"]).data.path == "images"
    method = compose(RunConfig, ["objective=win", "bank=per_site"]).method
    assert (method.objective, method.bank) == ("win", "per_site")
    policy = read_policy(yaml.safe_dump({"format": 1, **API["policy_keys"]}).encode())
    assert {key: getattr(policy, key) for key in API["policy_keys"]} == API["policy_keys"]


@pytest.fixture
def hooks_called(released, monkeypatch):
    """`user_plugin.py`, importable and installed with entry points."""
    installed = released / "user_plugin-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: user_plugin\nVersion: 1\n")
    entries = {"methods": "EveryHook", "models": "two_layers", "readers": "read_rows"}
    lines = (f"[fedwin.{group}]\nmine = user_plugin:{name}\n" for group, name in entries.items())
    (installed / "entry_points.txt").write_text("".join(lines))
    monkeypatch.syspath_prepend(released)
    monkeypatch.setenv("HOOK_LOG", str(released / "hooks"))
    yield lambda: set((released / "hooks").read_text().split())
    sys.modules.pop("user_plugin", None)


@pytest.mark.parametrize(
    "keys",
    [
        "method._target_=user_plugin.EveryHook model._target_=user_plugin.two_layers "
        "data._target_=user_plugin.read_rows",
        "method.name=mine model.name=mine data.reader=mine",
    ],
)
def test_every_hook_of_a_plug_in_is_called(hooks_called, keys):
    run = fedwin.run(*SMALL, *keys.split(), "method.args.penalty=0.1")
    assert hooks_called() == {*API["method_hooks"], "model", "reader"} - {"summary"}
    assert run.summary["sites"]["d"]["images"] == 26


def test_the_examples_run(released, monkeypatch):
    (released / "examples").rename("released_examples")
    monkeypatch.syspath_prepend(released)
    targets = {
        "method": "released_examples.own_method.QuietLogits",
        "model": "released_examples.own_model.plain_net",
    }
    run = fedwin.run(
        *SMALL, *(f"{kind}._target_={name}" for kind, name in targets.items()), "model.args.width=8"
    )
    assert fedwin.load(run.bundle, targets=targets).classes == ["healthy", "ill"]


def test_renamed_classes_keep_their_released_names():
    from fedwin.results.study.folder import Job, RunKey

    from fedwin.workflows.api import FinishedRun, Run

    assert (Job, Run) == (RunKey, FinishedRun)
