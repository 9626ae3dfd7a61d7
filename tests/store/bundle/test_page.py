"""The page that `predict` writes for a clinician."""

import base64
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from browser import MARKUP, Opened, open_page
from PIL import Image

import fedwin
from fedwin import predict
from fedwin.data import inputs
from fedwin.data.images.reader import UnreadableImage
from fedwin.reports import prediction_page
from fedwin.reports.prediction_page import PredictionPage, percent
from fedwin.store.bundle.predictor import Prediction
from fedwin.tasks import Classification, Decision, Multilabel

RELEASED = Path(__file__).parents[2] / "released"


def page_of(bundle, images, folder, *more):
    assert predict.main([f"bundle={bundle}", f"images={images}", f"out={folder / 'p.csv'}", *more]) == 0
    return folder / "p.html"


def pictures_in(page):
    found = (attributes["src"] for tag, attributes in page.elements if tag == "img")
    return [Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))) for source in found]


def names_in(page):
    return [attributes["alt"] for tag, attributes in page.elements if tag == "img"]


@pytest.fixture
def filled(run, tmp_path):
    """`filled(classes, {name: probabilities or result})` is the page of a model that says just that."""

    def write(classes, results, task=Classification, **decision):
        bundle = fedwin.load(run.bundle)
        bundle.plan.classes, bundle.task, bundle.decision = classes, task(classes), Decision(**decision)
        page = PredictionPage(bundle)
        for name, result in results.items():
            if not isinstance(result, UnreadableImage):
                found = bundle.mean_of([Prediction("", dict(zip(classes, result, strict=True)))])
                drawn = {"preview": lambda: (Image.new("RGB", (8, 8)), []), "unfamiliar": "odd" in name}
                result = Prediction(**vars(found) | drawn)
            page.add(name, "", result)
        page.write(tmp_path / "page.html", "inbox", [])
        return Opened((tmp_path / "page.html").read_text())

    return write


def test_doubts_come_first_and_each_probability_stands_against_the_threshold(filled):
    chances = {"well": 0.01, "ill": 0.9, "less ill": 0.5, "near": 0.17, "nearer": 0.21, "odd": 0.9}
    results = {name: (chance, 1 - chance) for name, chance in chances.items()}
    page = filled(
        ["disease", "healthy"], results | {"bad": UnreadableImage("bad", "it is cut")}, threshold=0.2
    )
    assert names_in(page) == ["odd", "nearer", "near", "less ill", "ill", "well"]
    assert page.text.index("it is cut") < page.text.index("disease: 90%, above the threshold of 20%")
    assert "disease: 17%, below the threshold of 20%" in page.text
    assert "The model found disease in 4 images and healthy in 2 images." in page.text
    assert "For research only" in page.text


def test_of_more_classes_the_runner_up_makes_a_close_call(filled):
    page = filled(["a", "b", "c"], {"sure": (0.5, 0.25, 0.25), "near": (0.1, 0.4, 0.5)})
    assert names_in(page) == ["near", "sure"] and "Close call (1)" in page.text
    assert re.search(r"c: 50%\s+b: 40%\s+a: 10%", page.text) and "threshold of" not in page.text


def test_findings_have_their_own_thresholds(filled):
    results = {"none": (0.1, 0.01), "both": (0.9, 0.3)}
    page = filled(["Mass", "Fluid"], results, Multilabel, thresholds={"Fluid": 0.1})
    assert "Finding: Mass, Fluid (1)" in page.text and "Nothing found (1)" in page.text
    assert "Fluid: 30%, above the threshold of 10%" in page.text
    assert "Mass: 10%, below the threshold of 50%" in page.text


def test_a_long_page_keeps_the_most_doubtful_and_counts_the_rest(filled, monkeypatch):
    monkeypatch.setattr(prediction_page, "MOST_PICTURES", 3)
    monkeypatch.setattr(prediction_page, "MOST_ROWS", 4)
    results = {
        f"scan{n:02}": (0.5 + n / 1000, 0.5 - n / 1000) for n in np.random.default_rng(0).permutation(50)
    }
    page = filled(["disease", "healthy"], results)
    assert names_in(page) == ["scan00", "scan01", "scan02"]
    assert re.findall(r"scan\d+", page.text) == [f"scan{n:02}" for n in range(7)]
    assert "43 more are only in the CSV file" in page.text

    one = len(next(attributes["src"] for tag, attributes in page.elements if tag == "img"))
    monkeypatch.setattr(prediction_page, "PICTURE_BYTES", 2 * one)
    assert names_in(filled(["disease", "healthy"], results)) == ["scan00", "scan01"]


def test_no_probability_is_rounded_to_a_certainty():
    assert [*map(percent, (0.0004, 0.497, 0.5, 0.9996))] == ["under 0.1%", "49.7%", "50%", "over 99.9%"]


def test_in_a_browser_names_stay_text_and_nothing_is_requested(run, unseen, copy_of, tmp_path):
    def never_disease(values):
        values["classes"][1], values["decision"]["threshold"] = f"z{MARKUP}", 1

    bundle = copy_of(run.bundle, never_disease, seal=True)
    names = [f'"{MARKUP}.png', "{{ 6 * 7 }}.png", "a\u202egnp.png", "x" * 240 + ".png"]
    for name in names:
        shutil.copy(unseen / "healthy/00.png", tmp_path / name)
    cells = [*(name.replace('"', '""') for name in names), f"gone{MARKUP}.png"]
    (tmp_path / "list.csv").write_text("path,patient\n" + "".join(f'"{c}",</table>{MARKUP}\n' for c in cells))
    path = page_of(bundle, tmp_path / "list.csv", tmp_path)
    page = open_page(path)
    for text in (*names[:2], "a\\u202egnp.png", f"Patient </table>{MARKUP}", f"z{MARKUP}", f"gone{MARKUP}"):
        assert text in page.text
    assert len(pictures_in(page)) == 4 and "script" not in dict(page.elements)
    links = [value for _, found in page.elements for key, value in found.items() if key in ("src", "href")]
    assert all(link.startswith(("data:", "#")) for link in links)
    assert not path.stat().st_mode & 0o077


def test_an_image_is_decoded_once_and_shown_in_its_own_proportions(run, tmp_path, monkeypatch):
    Image.new("RGB", (1000, 500), (200, 0, 0)).save(tmp_path / "wide.png")
    opened, open_image = [], inputs.open_image
    monkeypatch.setattr(inputs, "open_image", lambda *args: opened.append(1) or open_image(*args))
    [picture] = pictures_in(Opened(page_of(run.bundle, tmp_path / "wide.png", tmp_path).read_text()))
    assert picture.size == (320, 160) and picture.getpixel((9, 9)) == pytest.approx((200, 0, 0), abs=3)
    assert opened == [1]


def test_grad_cam_stands_beside_the_image(run, unseen, tmp_path):
    pytest.importorskip("captum")
    path = page_of(run.bundle, unseen / "disease/01.png", tmp_path, "explain=true")
    [picture] = pictures_in(Opened(path.read_text()))
    assert picture.size == Image.open(tmp_path / "p_gradcam/01.png").size


@pytest.mark.parametrize(
    ("bundle", "image"),
    [
        ("e96c842/bundles/segmentation", "e96c842/images/0.png"),
        pytest.param("9f60e15/bundles/volume", "9f60e15/volumes/d0_image.nii.gz", marks=pytest.mark.slow),
    ],
)
def test_a_mask_is_outlined(bundle, image, tmp_path, rows_of):
    page = Opened(page_of(RELEASED / bundle, RELEASED / image, tmp_path).read_text())
    [row], [picture] = rows_of(tmp_path / "p.csv"), pictures_in(page)
    name = row["prediction"].split("|")[0]
    assert f"{name}: {percent(float(row[f'area_{name}']))} of the" in page.text
    colour = next(found["style"] for _, found in page.elements if found.get("class") == "swatch")
    assert np.abs(np.asarray(picture, int) - [*bytes.fromhex(colour[-6:])]).max(axis=2).min() < 40
