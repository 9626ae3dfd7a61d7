import json
import sys
from pathlib import Path

import pytest
import yaml

import fedwin
from fedwin import __main__
from fedwin.clients.policy import read_policy
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.trees import flatten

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
    source = released / "user_plugin.py"  # less the flag that CHANGELOG.md withdraws
    source.write_text(source.read_text().replace("weighs_by_gap = True", ""))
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
    assert hooks_called() == {*API["method_hooks"], "model", "reader"} - {"summary", "shares"}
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
