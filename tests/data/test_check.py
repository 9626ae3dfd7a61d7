import json
import shutil

import numpy as np
import pytest
from data.trees import BUNDLED_DICOM, class_folders, pixels, put, write_manifest
from PIL import Image

from fedwin.__main__ import main
from fedwin.check import CheckConfig
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig


@pytest.fixture
def check(capsys):
    def run(path, *arguments):
        assert main(["check", f"data.path={path}", "format=json", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_clean_data(tmp_path, check):
    root = class_folders(tmp_path / "data", each=5)
    (root / "b/benign").rename(root / "b/Benign")
    put(root, "a/benign/0_mask.png")
    shutil.copy(BUNDLED_DICOM / "CT_small.dcm", root / "a/malignant/scan")
    report = check(root, f"out={tmp_path / 'sheet.png'}", "strict=true", "data.image_size=96")
    assert report["problems"] == [] and report["notes"] == ["passed over masks: 1."]
    assert {name: (site["images"], site["classes"]) for name, site in report["sites"].items()} == {
        "a": (11, {"Benign": 5, "malignant": 6}),
        "b": (10, {"Benign": 5, "malignant": 5}),
    }
    assert report["sites"]["a"]["sizes"] == {"16 x 16": 10, "128 x 128": 1}
    assert report["sites"]["a"]["depths"] == {"8-bit RGB": 10, "16-bit DICOM MONOCHROME2": 1}
    with Image.open(report["contact_sheet"]) as sheet:
        tile = Image.fromarray(pixels("a/benign/0.png")).resize((96, 96), Image.Resampling.BICUBIC)
        assert np.array_equal(sheet.crop((150, 26, 246, 122)), tile)


def test_spoilt_data(tmp_path, check):
    class_folders(tmp_path, each=6)
    shutil.copy(tmp_path / "a/benign/0.png", tmp_path / "a/malignant/copy.png")
    Image.fromarray(pixels("large", 200)).save(tmp_path / "a/benign/original.png")
    Image.fromarray(pixels("large", 200)).resize((120, 120)).save(tmp_path / "b/benign/again.jpg", quality=85)
    Image.new("RGB", (9, 9), "navy").save(tmp_path / "b/benign/flat.png")
    (tmp_path / "b/benign/1.png").write_bytes((tmp_path / "b/benign/1.png").read_bytes()[:200])
    put(tmp_path, "b/cyst/0.png", "c/benign/0.png")
    (tmp_path / "c/benign/0.png").write_bytes(b"")
    report = check(tmp_path, "data.positive_class=tumour")
    for texts in (
        ("Duplicate images within a, under different labels", "copy.png"),
        ("Duplicate images across a, b", "original.png", "again.jpg"),
        ("flat colour", "flat.png"),
        ("1.png", "truncated"),
        ("0.png", "empty"),
        ("cyst is only at b",),
        ("positive_class=tumour",),
    ):
        assert sum(all(text in problem for text in texts) for problem in report["problems"]) == 1, texts
    assert sum("Duplicate" in problem for problem in report["problems"]) == 2
    assert [(site["images"], site["skipped"]) for site in report["sites"].values()] == [
        (14, 0),
        (14, 1),
        (0, 1),
    ]


def test_bad_rows_are_problems_and_strict_fails_on_them(tmp_path, capsys):
    write_manifest(put(tmp_path, "0.png"), "path,site,label", "0.png,[red]a,[b]x", "1.png,[red]a,x")
    assert main(["check", f"data.path={tmp_path}", "strict=true"]) == 1
    text = capsys.readouterr().out
    assert all(part in text for part in ("[red]a", "[b]x", "16 x 16", "row 3: the file 1.png is missing"))


def test_a_pattern_that_fits_few_of_a_sites_names_is_one_problem(tmp_path, check, capsys):
    put(tmp_path, *(f"a/{name}.png" for name in ("x/1", "x/2", "y/3", "y/p_4")))
    put(tmp_path, *(f"b/{name}.png" for name in ("x/q_1", "x/2", "y/r_3", "y/4")))
    pattern = "data.pattern={patient}_*"
    report = check(tmp_path, pattern)
    common, *single = [problem for problem in report["problems"] if "not fit" in problem]
    assert f"3 of its 4 names, such as {tmp_path / 'a/x/1.png'}" in common
    assert "data.sites.a.pattern" in common and len(single) == 2
    assert [site["skipped"] for site in report["sites"].values()] == [3, 2]
    for command, status in ((["check"], 0), (["simulate", "method=fedavg"], 1)):
        assert main([*command, f"data.path={tmp_path}", pattern]) == status
        printed = "".join(capsys.readouterr())
        assert "data.sites.a.pattern" in printed and "data.skip_bad" not in printed
    assert check(tmp_path, pattern, "data.sites.a.pattern=null")["sites"]["a"]["images"] == 4


def test_one_sites_folder_and_findings(tmp_path, check):
    class_folders(tmp_path)
    assert check(tmp_path / "a")["sites"]["a"]["classes"] == {"benign": 3, "malignant": 3}
    write_manifest(tmp_path / "b", "path,mass,edema", "benign/0.png,1,", "benign/1.png,1,0")
    assert check(tmp_path / "b", "data.findings=[mass,edema]")["sites"]["b"]["classes"] == {
        "mass": 2,
        "edema": 0,
    }


def test_synthetic_eyes_are_not_duplicates(check):
    report = check("null", "data.sites=[hospital_01]", "data.image_size=24")
    assert report["problems"] == [] and report["sites"]["hospital_01"]["images"] >= 150


@pytest.mark.parametrize("argument", ["data.path=nowhere", "format=xml", "out=sheet.csv"])
def test_a_mistake_is_one_message(argument, capsys):
    assert main(["check", argument]) == 1
    output = capsys.readouterr()
    assert not output.out and argument in output.err.replace("'", "") and len(output.err.splitlines()) == 1


def test_masks_are_checked_at_the_size_that_a_run_would_use():
    sizes = {compose(schema, ["task=segmentation"]).data.image_size for schema in (CheckConfig, RunConfig)}
    assert sizes == {128}
