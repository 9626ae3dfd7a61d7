"""The page of a run that has yet to finish."""

import base64
import re
import time
from dataclasses import replace

import pytest
from browser import MARKUP, open_page
from support import tap

from benchmarks.federations import wait_until
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.reports import live_page
from fedwin.reports.live_page import Watch
from fedwin.reports.page import Live, Page
from fedwin.store.checkpoint import Measurement, ServerState, Snapshot
from fedwin.store.run_folder import Roster, RunFolder


def after(rounds):
    history = []
    for number in range(1, rounds + 1):
        for site, offset in ((MARKUP, 0), ("b", 0.2)):
            history.append(Measurement(number, site, "", "train_loss", 1 / number + offset))
            history.append(Measurement(number, site, "site", "auc", 0.999))
            history.append(Measurement(number, site, "unseen", "auc", 0.4 + number / 10 + offset))
    latest = Snapshot(round=rounds, weights={}, score=0.5 + rounds / 10)
    sites = {name: {"synthetic": True} for name in (MARKUP, "b")}
    return ServerState(
        [MARKUP, "well"], sites, latest, latest, history=history, notes=[f"{MARKUP} was late."]
    )


@pytest.fixture
def folder(tmp_path):
    made = RunFolder(tmp_path / "run")
    made.start(RunConfig(rounds=10), Roster({MARKUP: [MARKUP], "b": ["b"]}, ["c"], simulated=False))
    return made


def test_it_shows_rounds_curves_sites_and_the_time_left(folder):
    moments = iter([0, 50, 58, 70, 74])  # a slow first round, then 8 s and 12 s, and 4 s of the fourth
    watch = Watch(folder, lambda: [MARKUP, "c"], None, moments.__next__)
    watch.begin(folder.config(), "auc", after(0), 10)
    for number in (1, 2, 3):
        watch.round_ended(after(number), 10)
    watch.write()
    page = open_page(folder.path / "report.html")
    text = " ".join(page.text.split())
    assert "3 of 10" in text and "about 66 s" in text and f"{MARKUP} was late." in text
    assert f"{MARKUP} trains yes 3 0.700 b trains no 3 0.900 c held out yes at the end" in text
    assert ["hidden" in keys for _, keys in page.elements if keys.get("id") == "stale"] == [True]
    (picture,) = (keys["src"] for tag, keys in page.elements if tag == "img")
    lines = re.findall(r'polyline points="(.*?)"', base64.b64decode(picture.partition(",")[2]).decode())
    loss, score = ([float(point.split(",")[1]) for point in line.split()] for line in lines)
    assert len(loss) == 3 and loss == sorted(loss) and score == sorted(score, reverse=True)  # y runs down


@pytest.mark.parametrize(("stale_after", "said"), [(30, True), (None, False)])
def test_an_old_page_says_that_it_is_stale_unless_its_run_has_ended(tmp_path, stale_after, said):
    Page("A run", {}, [], live=Live(time.time() - 600, stale_after)).write(tmp_path / "report.html")
    assert ("rewritten it for 10 minutes" in open_page(tmp_path / "report.html").text) == said


@pytest.mark.slow
def test_an_open_page_loads_itself_again_unless_its_run_finished_long_ago(tmp_path):
    """Chromium cannot print a page that reloads, so frames hold them and count their loads."""
    Page("A run", {}, [], live=Live(time.time(), 30)).write(tmp_path / "going.html")
    Page("A run", {}, [], live=Live(time.time() - 700, None, 600)).write(tmp_path / "over.html")
    frame = '<iframe src="{0}.html" onload="document.body.append(this.title)" title="[{0}]"></iframe>'
    (tmp_path / "frames.html").write_text(frame.format("going") + frame.format("over"))
    text = open_page(tmp_path / "frames.html", "--virtual-time-budget=12000").text
    assert text.count("[going]") > 1 and text.count("[over]") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "said"),
    [
        (KeyboardInterrupt(), "The run has stopped."),
        (UserError(f"{MARKUP} is full."), f"The run has failed: {MARKUP} is full."),
        (RuntimeError("/secret/path"), "The run has failed: RuntimeError."),
    ],
)
def test_it_says_how_the_run_ended(folder, error, said):
    with pytest.raises(type(error)), Watch(folder, list, after(2)):
        raise error
    text = open_page(folder.path / "report.html").text
    assert said in text and "2 of 10" in text and "secret" not in text and "time left" not in text


def test_a_page_that_cannot_be_written_does_not_end_the_run(folder, caplog):
    (folder.path / "report.html").mkdir()
    with Watch(folder, list, replace(after(1), notes=[])) as watch:
        watch.write()
    assert caplog.text.count("report.html is not current") == 1


def test_a_simulation_keeps_it_current_and_holds_back_the_unseen_score(simulate, tmp_path, monkeypatch):
    file, pages = tmp_path / "report.html", []

    def look(one):
        awaited = {(protocol.TRAIN, "hospital_01"): f"{one.request.header.round - 1} of 2"}
        if text := (awaited | {(protocol.SCORE, "hospital_04"): "finishing"}).get((one.kind, one.client)):
            wait_until(lambda: f"<b>{text}</b>" in file.read_text(), file.read_text)
            pages.append(file.read_text())

    monkeypatch.setattr(live_page, "EVERY", 0.1)
    tap(monkeypatch, look)
    summary = simulate(tmp_path, "method=fedavg").summary()
    assert len(pages) == 3 and all("at the end" in page and "unseen sites" not in page for page in pages)
    assert f"at unseen sites</span><b>{summary['unseen_mean']:.3f}" in file.read_text()
