"""Which runs a command asks for. Nothing here trains."""

import json
import sys

import pytest
from support import write_sites

from fedwin.configs import defaults
from fedwin.configs.command_schema import StudyConfig
from fedwin.configs.compose import compose, read_arguments
from fedwin.configs.resume import compose_study
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.store.checkpoint import LATEST, PREVIOUS
from fedwin.store.study_folder import RunKey, StudyFolder
from fedwin.study import main
from fedwin.workflows.study import TimeLeft
from fedwin.workflows.study.design import Planner, arm_configs, joined


def study(*arguments):
    return compose_study(StudyConfig, read_arguments(StudyConfig, arguments))


@pytest.fixture
def data(tmp_path):
    return f"data.path={write_sites(tmp_path / 'data', {site: {'x': 2, 'y': 2} for site in 'abc'})}"


def test_each_run_is_composed_as_simulate_would(tmp_path):
    (tmp_path / "method").mkdir()
    (tmp_path / "method/mine.yaml").write_text("name: win\nconsistency: 3\nkeep_last: 2\n")
    keys = ["model=resnet18", "method.consistency=0.5", f"config_dir={tmp_path}"]
    variant = "variants.v=method=win method.consistency=2 train.lr=0.1"
    configs = arm_configs(study(*keys, "methods=[win_win_early,mine,pooled,v]", variant))
    assert {name: settings[""] for name, settings in configs.items()} == {
        "win_win_early": compose(RunConfig, [*keys, "method=win_win_early"]),
        "mine": compose(RunConfig, [*keys, "method=mine"]),
        "pooled": compose(RunConfig, [*keys, "method=fedavg", "pooled=true"]),
        "v": compose(RunConfig, [*keys, "method=win", "method.consistency=2", "train.lr=0.1"]),
    }


def test_a_file_of_keys_and_a_sweep(tmp_path):
    (tmp_path / "s.yaml").write_text("methods: [win, v]\nrounds: 3\nmethod: {consistency: 4}\n")
    sweep = ["sweep.train.lr=[0.1,0.2]", "sweep.train.epochs=[1,2]", "variants.v=train.lr=0.3"]
    configs = arm_configs(study(f"config={tmp_path / 's.yaml'}", *sweep))
    assert [(c.train.lr, c.train.epochs) for c in configs["win"].values()] == [
        (0.1, 1),
        (0.1, 2),
        (0.2, 1),
        (0.2, 2),
    ]
    assert list(configs["v"]) == ["train.epochs=1", "train.epochs=2"]
    assert {(c.rounds, c.method.consistency, c.method.name) for c in configs["win"].values()} == {
        (3, 4, "win")
    }


@pytest.mark.parametrize(
    ("arguments", "folds"),
    [
        ([], {"a": ["a"], "b": ["b"], "c": ["c"]}),
        (["held_out=[B]"], {"b": ["b"]}),
        (["protocol=train_on_one", "sources=[a,c]"], {"from a": ["b", "c"], "from c": ["a", "b"]}),
        (["protocol=fixed", "held_out=[c,a]"], {"a+c": ["a", "c"]}),
        (["protocol=fixed", "splits.one=[a]", "splits.two=[b,c]"], {"one": ["a"], "two": ["b", "c"]}),
    ],
)
def test_protocols(data, arguments, folds):
    assert Planner(study(data, "methods=[fedavg]", *arguments)).design.folds == folds


def test_jobs_go_seed_by_seed_and_deepall_trains_once_at_every_site(data, tmp_path):
    planner = Planner(study(data, "methods=[tent,fedwin,pooled,deepall]", "seeds=[4,2]"))
    jobs = planner.design.jobs()
    assert [arm.kind for arm in planner.design.arms.values()] == [
        "many_images",
        "single_image",
        "pooled",
        "deepall",
    ]
    assert [job.seed for job in jobs] == [4] * 10 + [2] * 10
    config = planner.run_config(StudyFolder(tmp_path), jobs[3])
    assert (config.held_out, config.pooled, config.select, config.seed, config.workers) == (
        [],
        True,
        "last",
        4,
        1,
    )


def test_num_clients_counts_the_synthetic_hospitals_that_train(tiny):
    assert len(Planner(study(*tiny, "num_clients=2", "methods=[fedavg]")).design.folds) == 3


def test_a_folder_takes_more_runs_but_no_other_settings_or_data(data, tmp_path):
    folder, keys = (
        StudyFolder(tmp_path / "study"),
        [data, "methods=[v]", "variants.v=method=win", "seeds=[0]"],
    )
    folder.store(Planner(study(*keys)).design)

    def again(*more):
        return joined(folder, folder.design(), Planner(study(*keys, *more)).design)

    more = again("methods=[fedavg]", "seeds=[1]", "workers=3", "device=cpu", "group_by=label")
    assert (list(more.arms), more.seeds) == (["v", "fedavg"], [0, 1])
    for changes, message in {
        ("methods=[fedavg]", "rounds=77"): "rounds was .*, and cannot become 77",
        ("variants.v=method=win method.consistency=9",): "in v, method.consistency was",
        ("model.args.widths=[8,8]",): "model.args.widths was not set",
        ("protocol=train_on_one",): "protocol was leave_one_out",
        ("sweep.train.lr=[0.1]",): "sweep was",
    }.items():
        with pytest.raises(UserError, match=message):
            again(*changes)
    (tmp_path / "data/b/x/scan0.png").rename(tmp_path / "data/b/y/moved.png")
    with pytest.raises(UserError, match="images or labels of b have changed"):
        again()


OWN_CODE = """
from fedwin.methods import Method

class Mine(Method):
    pass

def read(path):
    files = sorted(path.glob("*/*/*.png"))
    return [{"path": str(file), "site": file.parts[-3], "label": file.parts[-2]} for file in files]
"""


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["variants.v=method=win method._target_=own_code.Mine"], "after v ran.* a new name, name a new out"),
        (["variants.v=method=win model._target_=own_code.read"], "after v ran"),
        (["variants.v=method=win data.augment.transform._target_=own_code.read"], "after v ran"),
        (["variants.v=method=win", "data._target_=own_code.read"], "whole study.* go on, name a new out"),
        (["variants.v=method=win", "data.sites.a._target_=own_code.read"], "whole study"),
    ],
)
def test_runs_of_code_that_was_edited_are_not_continued(data, tmp_path, monkeypatch, keys, cause):
    source, folder = tmp_path / "own_code.py", StudyFolder(tmp_path / "study")
    source.write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own_code", raising=False)

    def planned():
        return Planner(study(data, "methods=[v]", *keys)).design

    folder.store(first := planned())
    source.write_text(f"{OWN_CODE}WEIGHT = 2")
    edited = planned()
    run = folder.run(first.jobs()[0]).path
    run.mkdir(parents=True)
    (run / LATEST).touch()
    assert joined(folder, folder.design(), edited).arms == edited.arms != first.arms  # no round is stored
    (run / PREVIOUS).touch()
    joined(folder, folder.design(), first)
    with pytest.raises(UserError, match=f"the source of own_code.* was edited.*{cause}"):
        joined(folder, folder.design(), edited)

    stored = json.loads((folder.path / "study.json").read_text())
    del stored["code"], stored["arms"]["v"]["code"]
    (folder.path / "study.json").write_text(json.dumps(stored))
    assert joined(folder, folder.design(), edited).arms == edited.arms


def test_only_an_unchanged_command_gets_the_stored_settings(data, tmp_path, monkeypatch):
    folder = StudyFolder(tmp_path / "study")
    keys = [data, "methods=[v]", "variants.v=method=win", "privacy.epsilon=4", "data.sites.a.exclude=[z]"]
    folder.store(Planner(study(*keys, "rounds=3")).design)

    def again(*more):
        planner = Planner(study(*keys, *more), folder.design())
        joined(folder, folder.design(), planner.design)
        return planner.configs

    for changes, message in {
        (): "rounds was 3, and cannot become 30",
        ("rounds=3", "variants.v=method=fedavg"): "in v, method.name was win",
        ("rounds=3", "model=osnet"): "model.name was small",
    }.items():
        with pytest.raises(UserError, match=message):
            again(*changes)
    monkeypatch.setitem(defaults.PRIVATE, "train.lr", 0.7)
    configs = again("rounds=3", "methods=[v,fedavg,w]", "variants.w=method=win train.lr=0.7")
    assert [arm[""].train.lr for arm in configs.values()] == [0.2, 0.2, 0.7]
    assert configs["v"][""].data.sites == {"a": {"exclude": ["z"]}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["methods=[fedvag]"], "fedvag, which does not exist"),
        (["method=fedavg"], "takes methods="),
        (["seeds=[0,0]"], "none twice"),
        (["held_out=[z]"], "held_out names z"),
        (["protocol=fixed"], "needs held_out="),
        (["protocol=fixed", "held_out=[a,b,c]"], "holds out every site"),
        (["protocol=train_on_one", "methods=[dcn]"], "dcn needs two training sites"),
        (["data.sites=[a]"], "needs two sites"),
        (["sweep.train.lr=0.1"], "must be a [list]"),
        (["sweep.train.rl=[0.1]"], "did you mean train.lr"),
        (["sweep.seed=[1,2]"], "seed must be the same"),
        (["methods=[v]", "variants.v=data.path=x"], "data.path must be the same"),
        (["methods=[v]", "variants.v=rounds=0"], "In the runs of v"),
        (["methods=[win]", "variants.win=rounds=1"], "has the name of a method"),
        (["group_by=sex"], "not a column"),
        (["group_by=patient"], "would identify patients"),
        (["compare_to=win"], "must be one of fedavg"),
        (["report_only=true"], "holds no study"),
    ],
)
def test_a_mistake_ends_before_anything_is_written(data, tmp_path, capsys, arguments, message):
    assert main([data, "methods=[fedavg]", *arguments, f"out={tmp_path / 'study'}"]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "study").exists()


def test_a_foreign_or_newer_folder_is_refused(data, tmp_path, capsys):
    assert main([data, f"out={tmp_path}"]) == 1
    assert "is not empty" in capsys.readouterr().err
    (tmp_path / "study.json").write_text('{"format": 99}')
    assert main([f"resume={tmp_path}"]) == 1
    assert "Upgrade fedwin" in capsys.readouterr().err


def test_the_estimate_times_each_method_by_its_own_runs():
    jobs, now = [RunKey(method, "", "a", seed) for seed in range(3) for method in ("quick", "slow")], [0]
    estimate = TimeLeft(jobs, workers=2, clock=lambda: now[0])
    estimate.advance(jobs[0], 0)
    estimate.advance(jobs[1], 0)
    assert estimate.remaining() is None
    now[0] = 10
    estimate.end(jobs[0], finished=True)
    estimate.advance(jobs[1], 0.25)
    assert estimate.remaining() == (2 * 10 + 2.75 * 40) / 2
