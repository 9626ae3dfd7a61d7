"""Servers and nodes as real processes that skip seconds of imports, as copies of one that has done them."""

import gc
import multiprocessing.forkserver
import os
import pkgutil
import runpy
import sys

import pytest

from benchmarks.federations import Process, Processes

CONTEXT = multiprocessing.get_context("forkserver")
LOADED = ["fedwin.workflows.serve", "fedwin.workflows.node", __name__]
LOADED += ["torch._dynamo", "sklearn.metrics", "matplotlib.figure", "numba"]

# Shorter pauses than a hospital's network needs.
BRISK = {"fedwin.runtime.grpc.resident:RETRY": 0.3, "fedwin.runtime.grpc.connection:BEATS": 10}


def _run(command, arguments, log, constants):
    gc.freeze()  # a collection would copy every page that is shared
    with log.open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    for name, value in constants.items():
        module, _, attribute = name.partition(":")
        assert hasattr(pkgutil.resolve_name(module), attribute), name
        setattr(pkgutil.resolve_name(module), attribute, value)
    sys.argv[1:] = arguments
    runpy.run_module(f"fedwin.{command}", run_name="__main__")


class Copy(CONTEXT.Process):
    """With the part of `Popen` that `Process` uses."""

    returncode = property(lambda self: self.exitcode)
    wait = CONTEXT.Process.join

    def poll(self):
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)


class Forked(Process):
    def __init__(self, command, arguments, log, constants):
        self.log, self.popen = log, Copy(target=_run, args=(command, arguments, log, constants))
        log.touch()
        self.popen.start()


class Forks(Processes):
    def __init__(self, folder):
        super().__init__(folder)
        CONTEXT.set_forkserver_preload(LOADED)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
            patch.setenv("OMP_NUM_THREADS", "1")
            patch.setenv("GRPC_VERBOSITY", "NONE")
            multiprocessing.forkserver.ensure_running()

    def fedwin(self, command, *arguments, constants=None):
        """`constants` are set in the new process, by `module:NAME`."""
        log = self.folder / f"{len(self.started)}-{command}.log"
        self.started.append(Forked(command, list(map(str, arguments)), log, BRISK | (constants or {})))
        return self.started[-1]
