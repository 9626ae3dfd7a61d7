"""Data are known by their content, for resuming and in every cache."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pytest
from data.trees import config, pixels
from phantoms import phantom, save
from PIL import Image

from fedwin import simulate
from fedwin.configs.compose import compose
from fedwin.configs.data_schema import VolumesConfig
from fedwin.configs.schema import RunConfig
from fedwin.data import Preprocessing, open_site, same_data
from fedwin.data.datasets import DatasetSite
from fedwin.data.volumes.volume import Volume
from fedwin.workflows.run import run_simulation


def write(root, kind, number, seed):
    """An image or a mask whose file has the same size and date whatever the seed."""
    if root.name == "volumes":
        path = Path(save(root / kind / f"{number}.nii", phantom(seed)[kind == "masks"]))
    else:
        (path := root / kind / f"{number}.bmp").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(seed) if kind == "images" else np.uint8(pixels(seed)[..., 0] > 170)).save(path)
    os.utime(path, (1e9, 1e9))


@pytest.fixture(params=["pictures", "volumes"])
def root(request, tmp_path):
    for kind in ("images", "masks"):
        for number in range(2):
            write(tmp_path / request.param, kind, number, number)
    return tmp_path / request.param


def opened(root):
    volumes = VolumesConfig(enabled=root.name == "volumes", spacing=[2, 1.5, 3])
    return open_site(config(root, masks=True, volumes=volumes, cache=str(root.parent / "cache")), "a")


@pytest.mark.parametrize("kind", ["images", "masks"])
def test_other_bytes_of_the_same_size_and_date_are_other_data(root, kind):
    before = opened(root)
    fingerprint, state, seen = before.fingerprint(), before.decoded.state, np.array(before.decoded.pixels)
    write(root, kind, 0, 0)
    assert (opened(root).fingerprint(), opened(root).decoded.state) == (fingerprint, state)
    write(root, kind, 0, 7)
    after = opened(root)
    assert not same_data(after.fingerprint(), fingerprint) and after.decoded.state != state
    assert not np.array_equal(after.decoded.pixels, seen)


def test_a_repeat_reads_only_the_files_that_were_touched(root, monkeypatch):
    fingerprint, _ = opened(root).fingerprint(), opened(root).decoded
    read, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *args: read.append(args) or file_digest(*args))
    monkeypatch.setattr("fedwin.data.inputs.open_image", None)
    monkeypatch.setattr(f"{Volume.__module__}.open_volume", None)
    for touched in range(2):
        site = opened(root)
        assert len(site.images(Preprocessing.of(site.data))) == 2 and site.classes == ["0", "1"]
        assert site.fingerprint() == fingerprint and len(read) == touched
        write(root, "images", 1, 1)


def test_damage_to_any_file_of_the_cache_changes_nothing(root):
    def everything():
        site = opened(root)
        volumes = site.images(Preprocessing.of(site.data)) if root.name == "volumes" else []
        arrays = [array for one in volumes for array in (one.image, one.mask, one.centres, one.own_mask)]
        return site.fingerprint(), [array.tobytes() for array in (site.decoded.pixels, *arrays)]

    expected = everything()
    for pattern in ("*.u8", "*image.npy", "*mask.npy", "*centres.npy", "*.npz", "*.json"):
        for path in (root.parent / "cache").rglob(pattern):
            content = path.read_bytes()
            half = len(content) // 2
            zeroed = content[:half].ljust(len(content), b"\0")
            path.write_bytes(content.replace(b"3", b"4") if pattern == "*.json" else zeroed)
        assert everything() == expected


def test_a_run_does_not_resume_on_other_bytes(tmp_path, capsys):
    for number in range(8):
        write(tmp_path / "data" / "ab"[number // 4], "images", number, number)
        write(tmp_path / "data" / "ab"[number // 4], "other", number, number)
    keys = ["method=fedavg", "rounds=1", "workers=1", "data.image_size=16", "model.args.widths=[8]"]
    config = compose(RunConfig, [*keys, f"data.path={tmp_path / 'data'}", f"out={tmp_path / 'run'}"])
    (run_simulation(config, plots=False).path / "summary.json").unlink()
    write(tmp_path / "data/b", "images", 4, 9)
    assert simulate.main([f"resume={tmp_path / 'run'}"]) == 1 and "have changed: b" in capsys.readouterr().err


def test_a_dataset_is_known_by_its_pixels():
    one, same, other = (DatasetSite("a", [(pixels(key), "x")], None, config(None)) for key in (0, 0, 1))
    assert one.fingerprint() == same.fingerprint() and not same_data(one.fingerprint(), other.fingerprint())
    assert one.decoded.state == same.decoded.state != other.decoded.state
