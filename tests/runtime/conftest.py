import pytest

from fedwin.configs.compose import read_arguments
from fedwin.configs.resume import compose_run
from fedwin.configs.schema import RunConfig
from fedwin.strategies import rounds
from fedwin.workflows.run import run_simulation


@pytest.fixture(scope="session")
def in_process(simulate, tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("in_process") / "run")


@pytest.fixture
def assert_same(in_process):
    """The run has the weights, scores and site files of the tiny run in one process."""

    def names(run):
        return sorted(
            (path.relative_to(run.path).parts[1], path.name) for path in run.path.glob("sites/**/*.*")
        )

    def check(run):
        for name in ("model/weights.safetensors", "metrics.csv"):
            assert (run.path / name).read_bytes() == (in_process.path / name).read_bytes()
        assert run.summary()["sites"] == in_process.summary()["sites"]
        assert names(run) == names(in_process)

    return check


@pytest.fixture
def first_round(simulate, monkeypatch):
    """`first_round(out, ...)` stops a tiny run once its first round is committed."""

    def stop(*_):
        raise KeyboardInterrupt

    def run(out, *arguments):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(rounds, "write_metrics", stop)
            simulate(out, *arguments)

    return run


@pytest.fixture
def resume():
    def run(out, *arguments):
        values = read_arguments(RunConfig, [f"resume={out}", *arguments])
        return run_simulation(compose_run(RunConfig, values), plots=False)

    return run
