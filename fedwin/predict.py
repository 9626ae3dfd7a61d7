"""Predict images with a model bundle, with no server.

  python -m fedwin.predict bundle=RUN/model images=FILE_OR_DIR out=predictions.csv
  python -m fedwin.predict bundle=model.zip images=manifest.csv                     with patients
  python -m fedwin.predict bundle=RUN/model images=DIR site_state=RUN/sites/NAME    at a training hospital
  python -m fedwin.predict bundle=RUN/model images=DIR explain=true                 with Grad-CAM pictures

Writes a row an image: path, prediction, p_<class> for each class, status, unfamiliar, distance,
model_hash, instance_uid, close_call and patient. Beside it go a page to read (predictions.html), a row
for each known patient (predictions_patients.csv), and a segmentation model's masks.
Earlier predictions are kept. docs/new-hospital.md has the steps.
"""

import sys
from collections.abc import Sequence

from fedwin.cli import console, run_command, show_progress
from fedwin.configs.command_schema import PredictConfig
from fedwin.errors import UserError
from fedwin.loading import importing
from fedwin.words import counted


def _predict(config: PredictConfig) -> None:
    with importing():
        from fedwin.workflows.predict import predict_files

    with show_progress():
        tally = predict_files(config)
    if tally.earlier:
        console.print(f"The earlier predictions are now in {tally.earlier}")
    if not tally.predicted:
        raise UserError(f"No image could be read; {config.out} gives each cause. {tally.first_problem}.")
    console.print(f"Wrote {counted(tally.predicted, 'prediction')} to {config.out}")
    if tally.patients:
        console.print(f"Wrote {counted(tally.patients, 'patient')} to {tally.files.patients}")
    if tally.masks:
        console.print(f"Masks: {tally.masks}")
    if tally.explanations:
        console.print(f"Grad-CAM pictures: {tally.explanations}")
    console.print(f"Open this page in a browser: {tally.files.page}\n")
    if tally.unreadable:
        console.print(f"Unreadable files: {tally.unreadable}. The column `status` says why.")
    if tally.unfamiliar:
        console.print(f"Unfamiliar images: {tally.unfamiliar}. Look at them before you trust their rows.")
    if tally.close_calls:
        console.print(f"Close calls: {tally.close_calls}. A small change would turn their answer.")
    console.print(*tally.found, "The model is for research, and not for diagnosis.", sep="\n")


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(PredictConfig, _predict, __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
