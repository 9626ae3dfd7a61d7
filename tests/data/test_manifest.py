import codecs

import openpyxl
import pandas as pd
import pytest
from data.trees import config, everything, federation, put, rows, write_manifest

from fedwin import plugins
from fedwin.data import open_site, quick_problems
from fedwin.data.tables import sheets
from fedwin.errors import UserError

CLEAN = """path,site,label,patient,split
Zürich/001.png,Zürich,malignant,007,train
Zürich/002.png,Zürich,malignant,007,train
Zürich/003.png,Zürich,malignant,7,val
NA/001.png,NA,None,008,
NA/002.png,NA,1,,test
"""
EXPECTED = {
    "NA": [("NA/001.png", "None", "008", ""), ("NA/002.png", "1", "", "test")],
    "Zürich": [
        ("Zürich/001.png", "malignant", "007", "train"),
        ("Zürich/002.png", "malignant", "007", "train"),
        ("Zürich/003.png", "malignant", "7", "val"),
    ],
}
HEADER, *LINES = CLEAN.splitlines()
BODY = CLEAN.removeprefix(HEADER)

FORMS = {
    "clean": CLEAN,
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "semicolons": CLEAN.replace(",", ";"),
    "excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": "Image, site and class list; 2024\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "index column": "\n".join([f",{HEADER}", *(f"{n},{line}" for n, line in enumerate(LINES))]),
    "spaces": CLEAN.replace(",", " , "),
    "header case": " File Path,SITE,Label ,Patient ID,Split" + BODY,
    "common names": "filename,hospital,diagnosis,subject,set" + BODY,
    "other common names": "image,center,class,patient_id,split" + BODY,
    "backslashes": CLEAN.replace("/", "\\"),
    "another machine": "\n".join([HEADER, *(f"D:\\export\\{line}" for line in LINES)]),
    "path case": CLEAN.replace(".png", ".PNG").replace("NA/", "na/"),
    "no extension": CLEAN.replace(".png", ""),
    "bare ids": CLEAN.replace(".png", "").replace("NA/", "").replace("Zürich/", ""),
    "ids without their zeros": CLEAN.replace(".png", "").replace("NA/00", "").replace("Zürich/00", ""),
    "label case": CLEAN.replace("malignant,7", "MALIGNANT ,7"),
    "site case": CLEAN.replace("Zürich,malignant,7", "zürich,malignant,7"),
    "floats": CLEAN.replace(",1,", ",1.0,").replace(",7,", ",7.0,"),
    "padding": CLEAN.replace("None", "None\0\u200b"),
    "split words": CLEAN.replace("train", "Training").replace("val", "validation"),
    "no patient": CLEAN.replace(",,test", ",N/A,test"),
    "shuffled": "\n".join([HEADER, *reversed(LINES)]),
    "joined": "\n".join([HEADER, *LINES[:3], HEADER, *LINES]),
}


@pytest.fixture
def root(tmp_path):
    return put(tmp_path, *(line.split(",")[0] for line in LINES))


@pytest.mark.parametrize("form", FORMS)
def test_every_ordinary_form_reads_as_the_clean_one(root, form):
    content = FORMS[form]
    (root / "manifest.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    assert everything(federation(root), root) == EXPECTED


def test_xlsx(root):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Images")
    for row in [["Export"], [], *(line.split(",") for line in CLEAN.splitlines())]:
        sheet.append([int(cell) if cell.isdigit() else cell for cell in row])
    for cell in ("D4", "D5", "D7"):
        sheet[cell].number_format = "000"
    book.save(root / "Manifest.xlsx")
    assert everything(federation(root), root) == EXPECTED

    book.copy_worksheet(sheet)["C4"] = None
    book.save(root / "Manifest.xlsx")
    with pytest.raises(UserError, match="several sheets"):
        federation(root)
    with pytest.raises(UserError, match="row 4: the label is blank"):
        federation(root, sheet="Images Copy")


def test_columns_encoding_and_root_can_be_given(root, tmp_path_factory):
    file = tmp_path_factory.mktemp("elsewhere") / "list.txt"
    file.write_text("画像,病院,所見,label,split\nNA/001.png,東京,良性,x,3\n", encoding="shift_jis")
    columns = {"path": "画像", "site": "病院", "label": "所見", "split": ""}
    site = federation(file, columns=columns, encoding="shift_jis", image_root=str(root)).train["東京"]
    assert rows(site, root, "label", "split", "label_", "split_") == [("NA/001.png", "良性", "", "x", "3")]


def test_bad_rows_are_reported_together_or_skipped_and_counted(tmp_path):
    write_manifest(
        put(tmp_path, *(f"{n}.png" for n in range(9))),
        "path,site,label,split",
        "0.png,a,benign",
        "1.png,a,malignant",
        "",
        "2.png,a, ",
        '3.png,a,"benign, malignant"',
        "4.png,a,Benign/malignant",
        "gone.png,a,benign",
        "5.png,a,benign",
        "5.png,a,malignant",
        "6.png,,benign",
        "7.png,a,benign,fold 1",
        "8.png,a,benign,,malignant",
    )
    with pytest.raises(UserError) as raised:
        federation(tmp_path)
    for text in (
        "row 5: the label is blank",
        "row 6: 'benign, malignant' is more than one label",
        "row 7: 'Benign/malignant' is more than one label",
        "row 8: the file gone.png is missing",
        "rows 9, 10:",
        "row 11: the site is blank",
        "row 12: the split 'fold 1'",
        "row 13: it has 5 cells",
    ):
        assert f"manifest.csv, {text}" in str(raised.value)
    opened = federation(tmp_path, skip_bad=True)
    assert rows(opened.train["a"], tmp_path, "label") == [("0.png", "benign"), ("1.png", "malignant")]
    assert opened.train["a"].skipped == 8
    assert all(text in "\n".join(quick_problems(opened)) for text in ("left out: 8", "row 11"))


def test_an_id_never_borrows_another_sites_file(root):
    write_manifest(root, "id,site,label", "003,NA,x", "001,Zürich,x")
    with pytest.raises(UserError, match="row 2: the file 003 is missing"):
        federation(root)
    put(root, "NA/003.jpg", "NA/003.tif")
    with pytest.raises(UserError, match=r"row 2: 003 could be NA/003\.jpg, NA/003\.tif"):
        federation(root)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"path,site,label\n", "no rows"),
        (b"path,site\nNA/001.png,a", "no label column. Its columns are 'path', 'site'"),
        (b"path,label\nNA/001.png,a", "no site column"),
        (b"path,site,class,diagnosis\nNA/001.png,a,b,c", "could be in 'class' or 'diagnosis'"),
        (b'path,site,label,note\nNA/001.png,a,x,"open\nNA/002.png,a,x,', "row 2: a quotation mark"),
        (b"\xd0\xcf\x11\xe0", r"old \.xls"),
        (b"PK\3\4broken", "not a readable xlsx"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1", "not a CSV"),
        (b"x" * 2**21, "line past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_a_manifest(root, content, cause):
    (root / "manifest.csv").write_bytes(content)
    with pytest.raises(UserError, match=rf"manifest\.csv.*{cause}"):
        federation(root)


def test_limits(root, monkeypatch):
    with (root / "manifest.csv").open("wb") as file:
        file.truncate(sheets.MOST_BYTES + 1)
    with pytest.raises(UserError, match="limit of 1,073,741,824"):
        federation(root)
    monkeypatch.setattr(sheets, "MOST_ROWS", 99)
    with pytest.raises(UserError, match="limit of 99 rows"):
        federation(write_manifest(root, HEADER, *LINES * 20))


def test_label_map_for_all_sites_and_for_one(tmp_path):
    cells = ["a,0", "a,2.0", "a,9", 'a,"Carcinoma, NOS"', "b,0", "b,2"]
    put(tmp_path, *(f"{n}.png" for n in range(6)))
    write_manifest(tmp_path, "path,site,label", *(f"{n}.png,{text}" for n, text in enumerate(cells)))
    mapping = {0: "well", "2": "ill", 9: None, "carcinoma, nos": "ill", "B": {2: "well"}, "typo": "ill"}
    opened = federation(tmp_path, label_map=mapping)
    assert [list(site.table["label"]) for site in opened.train.values()] == [
        ["well", "ill", "ill"],
        ["well"] * 2,
    ]
    assert "no image has: typo" in "\n".join(quick_problems(opened))
    assert "drops: 1" in opened.train["a"].listing.asked[0]
    with pytest.raises(UserError, match=r"data\.label_map names c, but the sites are a, b"):
        federation(tmp_path, label_map={**mapping, "c": {0: "x"}})


def test_findings(root):
    lines = [
        "Image,Finding Labels,Edema,Pleural Effusion,Age",
        "NA/001.png,A|B,1.0,,050",
        "NA/002.png,,0,-1.0,7",
    ]
    data = config(write_manifest(root, *lines), findings=["edema", "pleural_effusion"])
    table = open_site(data, "here").table
    assert table[data.findings].values.tolist() == [[1, -1], [0, -1]] and table["edema"].dtype == "int64"
    assert list(table["Age"]) == ["050", "7"] and list(table["label"]) == ["", ""]
    write_manifest(root, *lines, "Zürich/001.png,,maybe,0,1")
    with pytest.raises(UserError, match="row 4: edema is 'maybe'"):
        open_site(data, "here")


def names_as_rows(path):
    return [
        {"path": file, "site": file.parent.name, "label": int(file.stem)} for file in path.glob("*/*.png")
    ]


def test_a_reader_of_ones_own(root, monkeypatch):
    monkeypatch.setattr(plugins, "by_target", lambda key, target: names_as_rows)
    assert federation(root, _target_="mine.read").train["Zürich"].classes == ["1", "2", "3"]
    frame = pd.DataFrame({"file": ["NA/001.png", "NA/002.png"], "site": "a", "label": [1, None]})
    monkeypatch.setattr(plugins, "by_name", lambda kind, name: lambda path: frame)
    with pytest.raises(UserError, match="The reader mine, row 2: the label is blank"):
        federation(root, reader="mine")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"reader": "absent"}, "not built in or installed"), ({"_target_": "builtins.str"}, "a dict")],
)
def test_a_bad_reader(root, keys, cause):
    with pytest.raises(UserError, match=cause):
        federation(root, **keys)
