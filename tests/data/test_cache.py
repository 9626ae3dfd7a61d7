import logging
import multiprocessing
import os
import signal
from itertools import count

import numpy as np
import pytest
from data.trees import class_folders, federation, pixels

from fedwin.data import Preprocessing, cache, inputs
from fedwin.data.cache import Cache
from fedwin.data.remarks import Flag, Lost, Marked, Meaning, Spacing
from fedwin.errors import UserError

AS_IS = Preprocessing(16)
ROWS = [[row] * 4 for row in range(200)]

forking = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def numbered(row):
    return np.full(4, row, np.uint8)


def get(folder, decode=numbered, state="state", threads=1):
    return Cache(str(folder), threads).get("slot", state, 200, (4,), decode, "Reading")


def test_images_are_decoded_once_until_a_file_changes(tmp_path, monkeypatch):
    root, read = class_folders(tmp_path / "data"), []
    before = sorted(root.rglob("*"))
    original = inputs.open_image
    monkeypatch.setattr(inputs, "open_image", lambda *a, **keys: read.append(a) or original(*a, **keys))

    def images():
        return federation(root, cache=str(tmp_path / "cache")).train["a"].images(AS_IS)

    first = images()
    assert isinstance(images(), np.memmap) and len(read) == 6
    (root / "a/benign/0.png").write_bytes((root / "b/benign/0.png").read_bytes())
    assert np.array_equal(images()[0], pixels("b/benign/0.png"))
    assert np.array_equal(first[0], pixels("a/benign/0.png"))
    assert sorted(root.rglob("*")) == before
    assert len(list((tmp_path / "cache").glob("*.u8"))) == 1


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_only_the_owner_can_read_it(tmp_path):
    get(tmp_path / "cache")
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_threads_keep_the_order(tmp_path):
    assert get(tmp_path, threads=3).pixels.tolist() == ROWS


@pytest.mark.parametrize("name", ["slot.u8", "slot.json"])
def test_a_damaged_entry_is_made_again(tmp_path, name):
    get(tmp_path)
    os.truncate(tmp_path / name, 5)
    assert get(tmp_path).pixels.tolist() == ROWS


def test_flipped_bits_are_noticed(tmp_path):
    get(tmp_path)
    (tmp_path / "slot.u8").write_bytes(bytes(800))
    assert get(tmp_path).pixels.tolist() == ROWS


def test_pixels_do_not_outlive_the_code_that_decoded_them(tmp_path, monkeypatch):
    root, read = class_folders(tmp_path), []
    federation(root).train["a"].images(AS_IS)
    original = inputs.open_image
    monkeypatch.setattr(inputs, "open_image", lambda *a, **keys: read.append(a) or original(*a, **keys))
    monkeypatch.setattr(inputs, "decoding_code", lambda: "changed")
    federation(root).train["a"].images(AS_IS)
    assert len(read) == 6


@pytest.mark.parametrize("library", ["pillow", "nibabel", "monai", "SimpleITK", "highdicom"])
def test_another_version_of_a_decoder_is_other_code(tmp_path, monkeypatch, library):
    before = inputs.decoding_code.__wrapped__()
    (tmp_path / f"{library}-99.dist-info").mkdir()
    (tmp_path / f"{library}-99.dist-info/METADATA").write_text(f"Name: {library}\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert inputs.decoding_code.__wrapped__() != before


def test_a_failure_is_remembered_only_while_it_lasts(tmp_path):
    def failing(row):
        if row == 7:
            raise UserError("no decoder")
        return numbered(row)

    assert get(tmp_path, failing).failures == get(tmp_path, failing).failures == {7: "no decoder"}
    assert get(tmp_path).pixels.tolist() == ROWS


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Choose another folder with data\.cache"):
        get(tmp_path / "file" / "cache")


def test_a_long_job_reports_progress(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cache, "time", type("Clock", (), {"monotonic": count().__next__}))
    with caplog.at_level(logging.INFO, "fedwin"):
        get(tmp_path)
    assert len(caplog.records) > 1 and caplog.records[-1].progress == (200, 200)


def in_processes(job, number):
    processes = [multiprocessing.get_context("fork").Process(target=job) for _ in range(number)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@forking
def test_a_killed_writer_leaves_nothing_wrong(tmp_path):
    def dying(row):
        return os.kill(os.getpid(), signal.SIGKILL) if row == 199 else numbered(0)

    get(tmp_path, state="old")
    assert in_processes(lambda: get(tmp_path, dying), 1) == [-signal.SIGKILL]
    assert get(tmp_path).pixels.tolist() == ROWS
    assert not list(tmp_path.glob("*.partial"))


@forking
def test_processes_at_once_decode_once(tmp_path):
    def counted(row):
        with (tmp_path / "calls").open("a") as file:
            file.write(".")
        return numbered(row)

    def job():
        assert get(tmp_path, counted).pixels.tolist() == ROWS

    assert in_processes(job, 3) == [0, 0, 0]
    assert len((tmp_path / "calls").read_text()) == 200


def test_remarks_come_back_from_the_cache_with_their_kinds(tmp_path):
    remarks = [Flag.VOID, Spacing(0.5, 0.25), Meaning("255/0/0", 2), Marked(2), Lost(2)]
    for _ in range(2):
        found = get(tmp_path, lambda row: (numbered(row), remarks if row in (3, 7) else []))
        assert found.remarks == {remark: [3, 7] for remark in remarks} and len(found.remarks) == 5
