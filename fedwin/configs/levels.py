"""The pixel levels that a `transformers` model expects, measured by running its image processor."""

import functools
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

_COLOURS = ((0, 0, 0), (255, 255, 255), (255, 0, 0), (200, 100, 50))
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
_LEVELS_ONLY = dict.fromkeys(("do_resize", "do_center_crop", "do_pad", "apply_ocr"), False)
_PLAIN_PROCESSOR = {"image_processor_type": "ViTImageProcessor"}  # it rescales and normalises, and no more


@dataclass(frozen=True)
class Levels:
    """The network gets (RGB - mean) / std, where RGB runs from 0 to 1, and then its colours in order."""

    mean: Any = None
    std: Any = None
    blue_first: bool = False
    doubt: str = ""  # why they are a guess
    fault: str = ""  # why no mean and deviation will do


def per_colour(levels: Any) -> Any:
    """Return a mean or deviation as a list, with a grey network's one number repeated for each colour."""
    if isinstance(levels, list | tuple):
        return list(levels) * (3 if len(levels) == 1 else 1)
    return [levels] * 3 if isinstance(levels, int | float) else levels


def processor_levels(settings: dict[str, Any], model_type: str) -> Levels:
    """Return the levels that an image processor with these settings gives."""
    if not settings:
        return Levels(doubt="has no preprocessor_config.json, so it gets ImageNet's pixel levels")
    # Other texts could name code or files, and sizes could take any memory.
    kept = {key: value for key, value in settings.items() if key in _CLASS_KEYS or _is_numeric(value)}
    kept |= {key: per_colour(kept[key]) for key in ("image_mean", "image_std") if type(kept.get(key)) is list}
    return _measured(json.dumps(kept | _LEVELS_ONLY), model_type)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, int | float) for item in value)
    return isinstance(value, int | float)


@functools.lru_cache(maxsize=16)
def _measured(content: str, model_type: str) -> Levels:
    import numpy as np
    from PIL import Image

    settings, doubt = json.loads(content), ""
    try:
        with quiet_transformers():
            if (processor := _processor(settings, model_type)) is None:
                unknown = "has an image processor that transformers lacks"
                if not {"image_mean", "image_std"} <= settings.keys():
                    return Levels(doubt=f"{unknown}, so it gets ImageNet's pixel levels")
                processor = _processor(settings | _PLAIN_PROCESSOR, model_type)
                if settings.keys() & _CLASS_KEYS:
                    doubt = f"{unknown}, so only its scale, mean and deviation are used"
            pictures = [Image.new("RGB", (32, 32), colour) for colour in _COLOURS]
            outputs = np.stack([processor(picture)["pixel_values"][0] for picture in pictures])
            pixels = outputs[:, :, outputs.shape[2] // 2, outputs.shape[3] // 2].astype(float)
    except Exception as error:  # each processor checks its settings in its own way
        return Levels(fault=f"has an image processor that fails ({' '.join(str(error).split()):.150})")
    for blue_first in (False, True):
        if found := _fitted(pixels[:, ::-1] if blue_first else pixels):
            stated = (getattr(processor, key, None) for key in ("image_mean", "image_std"))
            mean, std = map(_exact, found, stated)
            return Levels(mean, std, blue_first, doubt)
    return Levels(fault="has an image processor that does more than scale and shift each colour")


def _processor(settings: dict[str, Any], model_type: str) -> Any:
    """Return the processor that ships with `transformers`, or None. It sees nothing of the model's folder."""
    from transformers import AutoImageProcessor

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
        Path(folder, "config.json").write_text(json.dumps({"model_type": model_type}))
        try:
            return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except ValueError as error:
            if "Unrecognized image processor" in str(error):
                return None
            raise


def _fitted(pixels: "np.ndarray") -> "tuple[np.ndarray, np.ndarray] | None":
    """Return the mean and deviation that turn `_COLOURS` into these pixels, if there are any."""
    import numpy as np

    colours, black, span = np.array(_COLOURS) / 255, pixels[0], pixels[1] - pixels[0]
    if pixels.shape != colours.shape or not (np.isfinite(pixels).all() and (span > 0).all()):
        return None
    return (-black / span, 1 / span) if np.allclose((pixels - black) / span, colours, atol=1e-3) else None


def _exact(measured: "np.ndarray", stated: Any) -> list[float]:
    """Remove float32's error, so that a plan and its digest are the same on every machine."""
    if isinstance(stated, list | tuple) and len(stated) == 3 and abs(measured - stated).max() < 1e-5:
        return list(stated)
    return [float(f"{round(level, 7):.5g}") + 0.0 for level in measured]  # adding 0 turns -0 into 0


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back the library's notes and progress bars, which would print at every site."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
