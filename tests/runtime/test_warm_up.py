import numba
import pytest
from filelock import FileLock, Timeout
from numba.core import event

from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.runtime.local import warm_up


def held(path):
    try:
        with FileLock(path).acquire(blocking=False):
            return False
    except Timeout:
        return True


@pytest.fixture
def turns(tmp_path, monkeypatch):
    """The lock's file, with this process taking turns by it during the test."""
    listeners, register = [], event.register
    monkeypatch.setattr(event, "register", lambda *pair: listeners.append(pair) or register(*pair))
    warm_up.compile_in_turn(tmp_path / "lock")
    monkeypatch.undo()
    yield tmp_path / "lock"
    event.unregister(*listeners[0])


def test_the_lock_is_held_while_a_kernel_compiles_and_no_longer(turns):
    seen = []
    with event.install_recorder("numba:compile") as log:
        log.on_start = lambda _: seen.append(held(turns))
        assert numba.njit(lambda x: x + 1)(1) == 2
    assert seen == [True]
    assert not held(turns)


def test_a_worker_that_waits_too_long_compiles_anyway(turns, monkeypatch):
    def time_out(*_):
        raise Timeout(str(turns))

    monkeypatch.setattr(FileLock, "acquire", time_out)
    assert numba.njit(lambda x: x + 2)(1) == 3


def test_only_runs_with_cpu_kernels_take_turns():
    assert warm_up.kernel_lock(compose(RunConfig), "cpu").endswith("kernels.lock")
    assert not warm_up.kernel_lock(compose(RunConfig), "cuda:0")
    assert not warm_up.kernel_lock(compose(RunConfig, ["method=fedavg"]), "cpu")
