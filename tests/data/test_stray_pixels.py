"""DICOM with no window: a hot or dead pixel leaves the rest of the frame as it was."""

import json
from pathlib import Path

import numpy as np
import pydicom
import pytest
from data.trees import BUNDLED_DICOM

from fedwin.configs.data_schema import DataConfig
from fedwin.data import Preprocessing, read_image

RAMP = (np.arange(32 * 32).reshape(32, 32) % 256 * 4).astype(np.int16)
RELEASED = Path(__file__).parents[1] / "released/e96c842/bundles/fedavg/bundle.json"


def shown(path, values, steps):
    dataset = pydicom.dcmread(BUNDLED_DICOM / "CT_small.dcm")
    dataset.Rows, dataset.Columns, dataset.PixelData = *values.shape, values.tobytes()
    dataset.save_as(path / "frame.dcm")
    return read_image(path / "frame.dcm", steps)[..., 0]


def with_stray(value):
    values = RAMP.copy()
    values[0, 0] = value
    return values


@pytest.mark.parametrize("stray", [0, 4095, 32767, -3000])
def test_a_stray_pixel_changes_no_other(tmp_path, stray):
    steps = Preprocessing.from_dict(Preprocessing.of(DataConfig(image_size=32)).to_dict())
    assert np.array_equal(shown(tmp_path, with_stray(stray), steps)[1:], RAMP[1:] // 4)


def test_a_speck_on_a_blank_ground_is_kept(tmp_path):
    values = np.zeros_like(RAMP)
    values[5, 5] = 900
    assert shown(tmp_path, values, Preprocessing(32)).sum() == 255


def test_an_earlier_bundle_or_run_takes_the_whole_range(tmp_path):
    stored = json.loads(RELEASED.read_text())["preprocessing"] | {"image_size": 32}
    for steps in Preprocessing.from_dict(stored), Preprocessing.of(DataConfig(image_size=32, strict=False)):
        assert shown(tmp_path, with_stray(5100), steps)[1:].max() == 51
        assert "clip_strays" not in steps.to_dict()
