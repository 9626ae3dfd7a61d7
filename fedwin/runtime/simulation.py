"""Choosing how a simulation's clients run."""

from collections.abc import Mapping

from fedwin.clients.setup import Setup
from fedwin.configs.plan import targets_of
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.results.run_folder import RunFolder
from fedwin.runtime.grid import run_server
from fedwin.runtime.in_process import InProcess
from fedwin.runtime.launch import may_fork
from fedwin.runtime.placement import place
from fedwin.runtime.pool import Pool
from fedwin.runtime.processes import local_workers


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
    devices = place(config.device, config.workers, config.threads, len(folder.roster().clients))
    fork = may_fork(config.threads)
    if len(devices) > 1 and not fork and (target := _defined_in_script(config)):
        if config.workers != "auto":
            raise UserError(f"Workers cannot import {target}. Move it into a module, or set workers=1.")
        devices = devices[:1]
    if len(devices) == 1:
        run_server(folder, setups, InProcess(devices[0]))
        return
    with local_workers(devices, fork) as workers:
        run_server(folder, setups, Pool(workers, sizes))


def _defined_in_script(config: RunConfig) -> str | None:
    """A plug-in that lives in the caller's script or notebook, where no new interpreter can find it."""
    return next((target for target in targets_of(config).values() if target.startswith("__main__")), None)
