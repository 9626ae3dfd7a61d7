"""Manifests and folders whose plain reading is wrong: each is read rightly, or the doubt is named."""

import io
import shutil
import sys

import openpyxl
import pytest
from data.trees import class_folders, config, federation, put, rows, said, write_manifest
from PIL import Image

from fedwin.__main__ import main
from fedwin.data import open_site, split_site, warn_of_data
from fedwin.errors import UserError


def manifest(root, header, *lines):
    """Each line gains an image of its own."""
    put(root, *(f"{n}.png" for n in range(len(lines))))
    return write_manifest(root, f"path,{header}", *(f"{n}.png,{line}" for n, line in enumerate(lines)))


def column(root, name, **keys):
    return list(open_site(config(root, **keys), "north").table[name])


def sides(site, seed=0):
    return [side.tolist() for side in split_site(site, val_fraction=0.2, seed=seed)]


@pytest.mark.parametrize("heading", ["lesion_id", "Slide", "StudyInstanceUID", "Participant ID"])
def test_another_grouping_stands_in_for_the_patient(tmp_path, heading):
    manifest(tmp_path, f"dx,{heading}", "x,a", "x,a", "y,b", "y,c")
    assert column(tmp_path, "patient") == list("aabc") and "data.columns.patient" in said(tmp_path)
    assert column(tmp_path, "patient", columns={"patient": ""}) == [""] * 4


def test_an_unknown_grouping_is_named(tmp_path):
    manifest(tmp_path, "dx,polyp_id", "x,a", "x,a", "y,b")
    assert "rows share values of 'polyp_id'" in said(tmp_path)
    manifest(tmp_path, "dx,patient,lesion_id", "x,p,a", "x,,b", "y,,b")
    assert "rows share values of 'lesion_id'" in said(tmp_path)


@pytest.mark.parametrize("names", [["P1", "P2"], ["Doe_A", "Lee_K", "Roe_B", "Smith_J"], ["00123", "00456"]])
def test_folders_of_patients(tmp_path, names):
    assert "look like patients" in said(class_folders(tmp_path, "a", names, 2))


def test_a_site_that_is_a_part_of_the_body(tmp_path):
    manifest(tmp_path, "site,hospital,dx", "torso,north,x", "head/neck,north,y", "torso,south,x")
    assert {name: len(site) for name, site in federation(tmp_path).train.items()} == {"north": 2, "south": 1}
    assert "look like parts of the body" in said(manifest(tmp_path, "site,dx", "torso,x", "upper arm,y"))
    assert "'clinic' divides" in said(manifest(tmp_path, "site,clinic,dx", "OD,a,x", "OS,a,y", "OD,b,x"))


def test_a_split_under_any_heading(tmp_path):
    manifest(tmp_path, "label,fold", "x,train", "x,Train", "x,val", "x,test")
    assert sides(open_site(config(tmp_path), "north")) == [[0, 1], [2]]
    assert "'fold' may give a split" in said(manifest(tmp_path, "label,fold", "x,0", "x,1"))


def test_a_patient_in_another_case(tmp_path):
    manifest(tmp_path, "label,patient,split", "x,P1,train", "x,p1,val", "x,P3,val", "x,p3,", "x,P-03,train")
    assert sides(open_site(config(tmp_path), "north")) == [[0, 1, 4], [2, 3]]
    assert "moves them to one: P1." in said(tmp_path) and "may be one: P3 and P-03." in said(tmp_path)


@pytest.mark.parametrize(
    ("other", "alike"),
    [("North Hosp.", 1), ("North-Hosp", 1), ("Nórth Hosp", 1), ("North Hospital", 1), ("North Hosp 2", 0)],
)
def test_two_spellings_of_a_site(tmp_path, other, alike):
    found = said(manifest(tmp_path, "site,label", "North Hosp,x", f"{other},x"))
    assert sum("one hospital" in line and repr(other) in line for line in found.splitlines()) == alike


def test_a_site_or_class_that_vanishes_is_named(tmp_path):
    class_folders(tmp_path, ["north", "west_images_and_masks", "east_masks"])
    for name in ("south/benign/0.nii.gz", "north/cyst/0.heic", "north/rare/0.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("not readable")
    opened = federation(tmp_path, skip_bad=True)
    assert list(opened.train) == ["north", "west_images_and_masks"]
    assert all(text in said(tmp_path) for text in ("folders of masks: 1 (east_masks)", "north/cyst"))
    notes = "\n".join(warn_of_data(opened))
    assert all(text in notes for text in ("image: 1 (south)", "the class rare vanishes", "left out: 1"))
    write_manifest(tmp_path, "path,site,label", "north/benign/0.png,a,x", "gone.png,a,cyst")
    assert "a: the class cyst vanishes" in said(tmp_path)


def test_masks_and_patients_among_class_folders(tmp_path):
    class_folders(tmp_path, "a", ["patient_001", "patient_002"])
    mask = Image.new("L", (64, 64))
    mask.paste(255, (8, 8, 24, 24))
    for name in ("0_Annotation.png", "1_lesion.jpg"):
        mask.save(tmp_path / "a/patient_001" / name)
    assert all(
        text in said(tmp_path) for text in ("look like patients", "0_Annotation.png, ", "1_lesion.jpg.")
    )
    assert len(federation(tmp_path, exclude=["*_annotation.*", "*_lesion.jpg"]).train["a"]) == 6


@pytest.mark.parametrize("seed", range(4))
def test_copies_and_their_patients_stay_on_one_side(tmp_path, seed):
    manifest(tmp_path, "site,label,patient", *(f"north,x,p{n // 2}" for n in range(16)))
    for n in range(0, 16, 4):
        with Image.open(tmp_path / f"{n}.png") as picture:
            picture.save(tmp_path / f"{n + 2}.png", "JPEG" if n else "PNG", quality=98, subsampling=0)
    (tmp_path / "1.png").write_text("damaged")

    def families(site, chosen=slice(None)):
        return {int(patient[1:]) // 2 for patient in site.table["patient"].to_numpy()[chosen]}

    site = federation(tmp_path, skip_bad=True).train["north"]
    train, val = (families(site, side) for side in sides(site, seed))
    assert val and not train & val
    one, other = map(families, federation(tmp_path, skip_bad=True, num_clients=2).train.values())
    assert not one & other


def test_copies_that_disagree_or_reach_a_held_out_site(tmp_path):
    manifest(tmp_path, "site,label,Effusion", "a,x,0", "a,y,1", "a,x,0", "b,x,0")
    shutil.copy(tmp_path / "0.png", tmp_path / "1.png")
    shutil.copy(tmp_path / "2.png", tmp_path / "3.png")
    assert warn_of_data(federation(tmp_path, held_out="b"))[:2] == [
        "Duplicate images within a, under different labels (x, y): 2 files show 1 picture.",
        "Duplicate images across a, b, so a training site has images of the held-out b: "
        "2 files show 1 picture.",
    ]
    assert "with different findings (Effusion)" in said(tmp_path, findings=["Effusion"])


def workbook(root, lines, *merged):
    book = openpyxl.Workbook()
    book.active.append(["path", "site", "label", "patient"])
    for n, line in enumerate(lines):
        book.active.append([f"{n}.png", *line])
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(put(root, *(f"{n}.png" for n in range(len(lines)))) / "manifest.xlsx")
    return root


def test_a_merged_cell_fills_its_rows(tmp_path):
    workbook(tmp_path, [["north", "x", f"P{n}"] for n in range(4)], "B2:B5", "D2:D3")
    assert list(federation(tmp_path).train["north"].table["patient"]) == ["P0", "P0", "P2", "P3"]


def test_errors_and_unsaved_formulas_are_no_values(tmp_path):
    lines = [
        ["a", "#REF!", "p"],
        ["a", "x", "#VALUE!"],
        ["a", "x", '="P"&1'],
        ["a", "=B2", "p"],
        ["a", "x", "#N/A"],
    ]
    found = said(workbook(tmp_path, lines))
    for text in (
        "row 2: the label holds the spreadsheet error #REF!.\n",
        "row 3: the patient holds the spreadsheet error #VALUE!",
        "row 4: the patient is a formula with no stored value. Open the file in a spreadsheet",
        "row 5: the label is a formula",
        "unknown, in rows 6",
    ):
        assert text in found
    assert rows(federation(tmp_path, skip_bad=True).train["a"], tmp_path, "patient") == [("4.png", "")]


@pytest.mark.parametrize(("folder", "start"), [("set", "set"), ("a/set", "a/set"), ("archive", "set")])
def test_paths_that_start_above_the_manifest(tmp_path, folder, start):
    root = write_manifest(put(tmp_path / folder, "train/p/0.png"), "Path,label", f"{start}/train/p/0.png,x")
    assert column(root, "path") == [str(root / "train/p/0.png")]


def test_file_names_under_any_heading(tmp_path):
    write_manifest(put(tmp_path, "1_left.png"), "ID,Fundus,dx", "1,1_left.png,x")
    assert column(tmp_path, "path") == [str(tmp_path / "1_left.png")]
    assert "column 'ID' (data.columns.path)" in said(write_manifest(tmp_path, "ID,dx", "1,x"))


def test_findings_in_one_cell(tmp_path):
    manifest(tmp_path, "Finding Labels", "No Finding", "Effusion", "Edema|Effusion", '"edema, Mass"')
    assert 'task=multilabel "data.findings=[Edema,Effusion,Mass]"' in said(tmp_path)
    assert column(tmp_path, "Edema", findings=["Edema", "Effusion"]) == [0, 0, 1, 1]
    with pytest.raises(UserError, match="no columns 'Oedema'"):
        column(tmp_path, "Oedema", findings=["Oedema"])


def test_a_column_for_each_class(tmp_path):
    assert column(manifest(tmp_path, "MEL,NV,UNK", "1.0,0.0,0", "0,1,0"), "label") == ["MEL", "NV"]
    assert "row 5: exactly one" in said(manifest(tmp_path, "MEL,NV", "1e0,0", "0,1", "0,1", "?,0"))
    manifest(tmp_path, "MEL,NV,male", "1,0,1", "0,1,1", "1,1,0")
    assert column(tmp_path, "label", columns={"label": "MEL+NV"}, skip_bad=True) == ["MEL", "NV"]
    assert "row 4: exactly one of MEL, NV" in said(tmp_path, columns={"label": "MEL+NV"})


@pytest.mark.parametrize(
    ("name", "pattern", "expected"),
    [
        ("north/P7_ill_left.png", "{patient}_{label}_*", ("ill", "P7")),
        ("north/ill-3.png", "{label}-*.png", ("ill", "")),
        ("north/ill/P7/0.png", "{patient}/*", ("ill", "P7")),
        ("north/ill/scan_P7_2.png", r"(?P<patient>P\d+)", ("ill", "P7")),
    ],
)
def test_a_pattern_in_files_names(tmp_path, name, pattern, expected):
    put(tmp_path, name)
    for site in (
        federation(tmp_path, pattern=pattern).train["north"],
        open_site(config(tmp_path / "north", pattern=pattern), "north"),
    ):
        assert rows(site, tmp_path, "label", "patient") == [(name, *expected)]


def test_a_pattern_fills_a_manifest_and_names_a_file_that_does_not_fit(tmp_path):
    write_manifest(put(tmp_path, "P7_ill.png", "other.png"), "path", "P7_ill.png", "other.png")
    assert "row 3: its name does not fit" in said(tmp_path, pattern="{patient}_{label}")
    assert column(tmp_path, "label", pattern="{patient}_{label}", skip_bad=True) == ["ill"]


def test_pacs_goes_on_without_its_one_unreadable_file(tmp_path, caplog):
    class_folders(tmp_path / "kfold", ["photo", "sketch"], ["dog"])
    (tmp_path / "kfold/sketch/dog/1.png").write_bytes(b"\x89PNG")
    opened = federation(tmp_path, layout="pacs")
    assert "sketch: images left out, as they cannot be read: 1." in warn_of_data(opened)
    assert len(opened.train["sketch"]) == 2 and "1.png cannot be read" in caplog.text
    (tmp_path / "kfold/sketch/dog/2.png").write_bytes(b"\x89PNG")
    assert federation(tmp_path, layout="pacs").train["sketch"].skipped == 0


def test_a_console_that_lacks_a_sites_letters(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["check", f"data.path={manifest(tmp_path, 'site,label', 'Łąka,x')}"]) == 0
    assert b"\\u0141\\u0105ka" in out.buffer.getvalue()


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("pattern", "gone", "is_doubted"),
    [
        ("n*.png", ["ill/n1.png"], True),
        ("a/*1.png", ["ill/n1.png", "normal/1.png"], False),
        ("a/*/*1.png", ["ill/n1.png", "normal/1.png"], False),
        ("old", ["ill/old/2.png"], False),
        ("OL*/", ["ill/old/2.png"], False),
        ("{}/a/normal/1.png", ["normal/1.png"], False),
    ],
)
def test_exclude_drops_only_what_it_names(tmp_path, listed, pattern, gone, is_doubted):
    names = {"ill/0.png", "ill/n1.png", "ill/old/2.png", "normal/0.png", "normal/1.png"}
    root = put(tmp_path / "old/d/a", *names).parent
    if listed:
        write_manifest(root, "path,site,label", *(f"a/{name},a,{name.split('/')[0]}" for name in names))
    exclude = [pattern.format(root)]
    assert {path for (path,) in rows(federation(root, exclude=exclude).train["a"], root / "a")} == names - {
        *gone
    }
    assert ("does not leave out" in said(root, exclude=exclude)) == is_doubted
