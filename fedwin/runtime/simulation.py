"""Choosing the workers of a simulation or a study, and running a simulation on them."""

import logging
import multiprocessing
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import joblib
import torch
from flwr.app import Context, RecordDict

from fedwin import plugins
from fedwin.clients.setup import Setup
from fedwin.configs.plan import training_targets
from fedwin.configs.schema import RunConfig
from fedwin.devices import is_gpu, short_of_memory
from fedwin.errors import UserError, require_extra
from fedwin.models.running import pick_device, working_gpus
from fedwin.runtime.grid import RUN_ID, SERVER_ID, CarryingGrid, SimulationGrid
from fedwin.runtime.pool import Job, Pool, Worker, WorkerLost, load_training_code
from fedwin.runtime.processes import ProcessWorker
from fedwin.store.run_folder import RunFolder
from fedwin.strategies.rounds import app as server_app
from fedwin.words import counted

logger = logging.getLogger(__name__)


class _PoolWithCode(Pool):
    """Each job takes along the functions that were given as objects, so a restarted worker has them too."""

    def __init__(self, workers: Sequence[Worker], code: dict[str, bytes]) -> None:
        super().__init__(workers)
        self._code = code

    def submit(self, job: Job) -> None:
        super().submit(replace(job, function=partial(plugins.call_holding, self._code, job.function)))


def check_runtime(config: RunConfig) -> None:
    """Raise now what can be known without starting a worker. A cluster's devices are not this machine's."""
    if config.runtime.address is None:
        pick_device(config.device)
    if config.runtime.name == "ray":
        require_extra("ray", "runtime=ray", "ray")
        if target := _defined_in_script([config]):
            raise UserError(f"Workers cannot import {target}. Move it into a module, or use runtime=local.")
        _held_code([config])


def simulate(
    config: RunConfig, folder: RunFolder, setups: list[Setup], images: Mapping[str, int] | None = None
) -> None:
    """Run the ServerApp against a client for each setup, until the run in `folder` is finished.

    `images` counts each site's images, so that the largest clients can start first.
    """
    sizes = {
        setup.name: sum((images or {}).get(site, 0) for site in setup.simulated.sites)
        for setup in setups
        if setup.simulated
    }
    training = len(folder.roster().clients)
    with ExitStack() as stack:
        if config.runtime.name == "ray":
            from fedwin.runtime.ray import ray_pool

            workers = stack.enter_context(ray_pool(config, training)).workers
            pool: Pool = _PoolWithCode(workers, _held_code([config]))
            grid: SimulationGrid = CarryingGrid(setups, pool, sizes)
        elif len(devices := place(config.device, config.workers, config.threads, training)) > 1:
            pool = stack.enter_context(local_pool(devices, [config]))
            grid = SimulationGrid(setups, pool, sizes)
        else:
            pool = Pool([Worker(devices[0])])
            grid = SimulationGrid(setups, pool)
        names = ", ".join(sorted({worker.device for worker in pool.workers})).replace("cpu", "the CPU")
        logger.info(f"Computing on {names}, {counted(len(pool.workers), 'site')} at a time.")
        if config.train.graph is True and not is_gpu(torch.device(pool.workers[0].device)):
            logger.warning("train.graph=true has no effect: only CUDA has graphs.")
        with short_of_memory(_memory_advice(config, folder)):
            server_app(grid, Context(RUN_ID, SERVER_ID, {}, RecordDict(), {"run": str(folder.path)}))


def place(device: str, workers: int | str, threads: int, jobs: int) -> list[str]:
    """Return a device for each worker on this machine: at most one worker a job, and one a GPU."""
    chosen = pick_device(device)
    most = jobs if workers == "auto" else min(int(workers), jobs)
    if chosen.type == "cpu":
        room = max(joblib.cpu_count() // threads, 1) if workers == "auto" else most
        return ["cpu"] * min(room, most)
    if chosen.type == "cuda" and device in ("auto", "cuda") and most > 1:
        every = (f"cuda:{index}" for index in range(torch.cuda.device_count()))
        return list(working_gpus() if device == "auto" else every)[:most]
    return [str(chosen)][:most]


@contextmanager
def local_pool(devices: list[str], configs: list[RunConfig]) -> Iterator[Pool]:
    """Give a pool with a ready process for each device, or with this process alone if no other can serve."""
    fork = _may_fork(configs)
    code, obstacle = {}, None
    try:
        code = _held_code(configs)
    except UserError as error:
        obstacle = str(error).rstrip(".")
    if multiprocessing.current_process().daemon:
        obstacle = "A daemonic process can start no workers"
    elif not fork and (target := _defined_in_script(configs)):
        obstacle = f"Workers cannot import {target} unless it is in a module"
    if obstacle and len(devices) > 1:
        logger.warning(f"{obstacle}, so this process does all the work.")
    if obstacle or not devices:
        yield Pool([Worker(device) for device in devices[:1]])
        return
    with ExitStack() as stack:
        if fork:
            load_training_code()  # once, and not in each copy
        workers = [stack.enter_context(ProcessWorker(device, fork)) for device in devices]
        try:
            for worker, loading in [(worker, worker.submit(load_training_code)) for worker in workers]:
                worker.result(loading)
        except WorkerLost as lost:
            raise UserError(f"A worker {lost} as it started. If memory ran out, lower workers=.") from lost
        yield _PoolWithCode(workers, code)


def _may_fork(configs: list[RunConfig]) -> bool:
    """Whether workers can be copies of this process, which skip seconds of imports.

    A copy cannot use a GPU's driver or OpenMP's threads, and may find a lock held by a thread that it
    lacks. The progress bar's thread holds none that a worker takes. loky forks in no other pool's worker.
    """
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return (
        sys.platform == "linux"
        and all(config.threads == 1 for config in configs)
        and all(type(thread).__module__ == "rich.live" for thread in others)
        and multiprocessing.parent_process() is None
        and not torch.accelerator.is_available()
    )


def _defined_in_script(configs: list[RunConfig]) -> str | None:
    """Return a plug-in that lives in the caller's script or notebook, where no new interpreter finds it."""
    for config in configs:
        for target in (*training_targets(config).values(), config.data._target_ or ""):
            if target.startswith("__main__"):
                return target
    return None


def _held_code(configs: list[RunConfig]) -> dict[str, bytes]:
    """Return the plug-ins that were given as objects, in the form in which workers get them."""
    try:
        return plugins.packed(target for config in configs for target in training_targets(config).values())
    except Exception as error:  # an object may raise anything as it is pickled
        raise UserError(f"The function given as model= cannot be sent to workers ({error}).") from error


def _memory_advice(config: RunConfig, folder: RunFolder) -> str:
    """Return the end of the sentence "The GPU ran out of memory ..."."""
    sizes = f"with train.batch_size={config.train.batch_size}, data.image_size={config.data.image_size}"
    shares_gpu = (config.runtime.gpus or 1) < 1
    remedy = "runtime.gpus=1" if shares_gpu else "train.graph=false or another device="
    resume = f"resume={folder.path} with {remedy}"
    return f"{sizes}. Start anew with a smaller batch or smaller images, or try {resume}."
