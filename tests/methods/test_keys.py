"""A key that the chosen method does not read is named, and is no error."""

import dataclasses

import pytest

import fedwin
from fedwin.configs.command_schema import StudyConfig
from fedwin.configs.compose import compose, group_options, read_arguments
from fedwin.configs.resume import compose_run, compose_study
from fedwin.configs.schema import RunConfig
from fedwin.methods import build_method
from fedwin.workflows.ignored_keys import warn_of_ignored
from fedwin.workflows.study.design import Planner


@pytest.fixture
def named(caplog):
    """The keys that have been warned of since the last call."""

    def keys():
        found = [text.split()[0] for text in caplog.messages if "has no effect" in text]
        caplog.clear()
        return found

    return keys


def warn(*arguments):
    config = compose_run(RunConfig, read_arguments(RunConfig, arguments))
    warn_of_ignored([(config.method, config.method_keys)])


@pytest.mark.parametrize(
    ("arguments", "ignored"),
    [
        ("method=fedavg method.episodes.every=3", ["method.episodes.every"]),
        ("method=fedavg method.keep_last=0", ["method.keep_last"]),
        ("method=win bank=per_site method.window.ratio=0.5", ["method.bank"]),
        ("method=fedwin method.episodes.every=3 method.args.detach_site=true", []),
        ("method=fedavg method._target_=examples.own_method.QuietLogits method.keep_last=1", []),
    ],
)
def test_an_ignored_key_is_named(named, arguments, ignored):
    warn(*arguments.split())
    assert named() == ignored


@pytest.mark.parametrize("name", group_options("method"))
def test_a_preset_sets_only_what_its_method_reads(named, name):
    warn(f"method={name}")
    assert named() == []
    settings = compose(RunConfig, [f"method={name}"]).method
    bare = build_method(dataclasses.replace(settings, args={}))
    assert {key: getattr(bare, key) for key in settings.args} == settings.args


def test_a_run_warns_once_and_its_stored_settings_never(named, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("fedwin.workflows.run.write_run_report", lambda *_, **__: None)
    fedwin.run(*tiny, method="fedavg", rounds=1, out=tmp_path)
    assert named() == ["method.episodes.every", "method.episodes.steps"]
    warn(f"resume={tmp_path}")
    warn(f"config={tmp_path}/config.yaml", "seed=1")
    assert named() == []
    warn(f"config={tmp_path}/config.yaml", "method.episodes.every=3")
    assert named() == ["method.episodes.every"]


@pytest.mark.parametrize(("methods", "count"), [("[fedavg,fedwin]", 0), ("[fedavg,fedprox]", 2)])
def test_a_study_warns_once_of_a_key_that_no_arm_reads(named, tiny, methods, count):
    Planner(compose_study(StudyConfig, read_arguments(StudyConfig, [*tiny, f"methods={methods}"])))
    assert named() == ["method.episodes.every", "method.episodes.steps"][:count]
