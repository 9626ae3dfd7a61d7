"""Choosing how a simulation's clients run."""

from fedwin.clients.setup import Setup
from fedwin.configs.schema import RunConfig
from fedwin.results.run_folder import RunFolder
from fedwin.runtime.grid import run_server
from fedwin.runtime.in_process import InProcess


def simulate(config: RunConfig, folder: RunFolder, setups: list[Setup]) -> None:
    """Run the ServerApp against a client for each setup, until the run in `folder` is finished."""
    run_server(folder, setups, InProcess())
