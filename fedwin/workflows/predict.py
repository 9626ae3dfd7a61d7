"""Predicting a file or a folder with a bundle."""

from pathlib import Path

from fedwin.configs.predict_schema import PredictConfig
from fedwin.data import find_images
from fedwin.errors import UserError
from fedwin.files import csv_text, write_atomically
from fedwin.results.bundle import Bundle


def predict_files(config: PredictConfig) -> int:
    """Write the predictions, and return how many there are."""
    bundle = Bundle(str(config.bundle), config.device)
    paths = list(find_images(Path(str(config.images))))
    if not paths:
        raise UserError(f"images={config.images} holds no image.")
    found = bundle.predict_many(paths, config.batch_size)
    rows = (
        [str(path), one.prediction, *one.probabilities.values()]
        for path, one in zip(paths, found, strict=True)
    )
    header = ["path", "prediction", *(f"p_{name}" for name in bundle.classes)]
    write_atomically(Path(config.out), csv_text(header, rows))
    return len(paths)
