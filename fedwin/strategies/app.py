"""The ServerApp, the same on every runtime. Its run configuration has one key: `run`, the run's folder."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedwin.results.run_folder import RunFolder
from fedwin.strategies.rounds import run_rounds

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    run_rounds(grid, RunFolder(Path(str(context.run_config["run"]))))
