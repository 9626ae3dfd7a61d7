"""The ServerApp, the same on every runtime.

Its run configuration holds `run`, the run's folder, and where sites must connect, `wait` and `grace`.
"""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedwin.store.run_folder import RunFolder
from fedwin.strategies.attendance import Attendance
from fedwin.strategies.rounds import run_rounds

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    keys = context.run_config
    attendance = Attendance(float(keys.get("wait", 0)), float(keys.get("grace", 0)))
    run_rounds(grid, RunFolder(Path(str(keys["run"]))), attendance)
