"""Predict images with a model bundle, with no server.

  python -m fedwin.predict bundle=RUN/model images=FILE_OR_DIR out=predictions.csv

Writes a row an image: path, prediction, and p_<class> for each class.
"""

import sys
from collections.abc import Sequence

from fedwin.cli import console, run_command, show_progress
from fedwin.configs.predict_schema import PredictConfig


def _predict(config: PredictConfig) -> None:
    from fedwin.workflows.predict import predict_files

    with show_progress():
        count = predict_files(config)
    console.print(f"Wrote {count} prediction{'s' * (count != 1)} to {config.out}")


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(PredictConfig, _predict, __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
