"""A study's tables and figures, as a paper takes them."""

import re
import shutil
import subprocess

import pytest

from fedwin.analysis.intervals import Estimate
from fedwin.configs.compose import group_options
from fedwin.reports import plotting
from fedwin.reports.plotting import FOR_PRINT
from fedwin.reports.study_tables import printed_names
from fedwin.reports.table import Table
from fedwin.store.study_folder import MANY_IMAGES
from fedwin.study import main

SITES = ["<script>", "a_b&c", "Malmö 100%", "[x]\\{#"]


def scores(columns, rows):
    cell = Estimate(value=0.5, sd=0.01, low=0.4, high=0.6, seeds=3)
    headings = ["Method", *(f"site {number}" for number in range(columns))]
    return Table.of("Scores", headings, [[f"m{number}", *[cell] * columns] for number in range(rows)])


@pytest.fixture(scope="module")
def study(invented_study, tmp_path_factory):
    skills = {"fedavg": 1, "fedwin": 3, "ibn_b": 0.2, "my_own": 2, "tent": 2, "deepall": 3}
    folder = invented_study(
        tmp_path_factory.mktemp("paper"), skills, sites=SITES, kinds={"tent": MANY_IMAGES}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plotting, "FOR_PRINT", FOR_PRINT)
        assert main([f"resume={folder.path}", "report_only=true", "resamples=100"]) == 0
    return folder.path


def test_a_table_takes_the_room_that_it_needs_and_loses_no_cell():
    assert r"\begin{table}" in scores(1, 2).latex() and r"\begin{table*}" in scores(2, 2).latex()
    assert r"m0 & $0.500 \pm 0.010\ [0.400, 0.600]$ \\" in scores(1, 2).latex()
    large = scores(15, 30).latex("large")
    assert large.count(r"0.500 \pm 0.010") == large.count("[0.400, 0.600]") == 15 * 30
    assert large.count(r"\begin{table*}") > 1 and large.count(r"\label{tab:large}") == 1


def test_every_preset_has_a_printed_name():
    assert all(key != name for key, name in printed_names(group_options("method")).items())
    assert [*printed_names(["ibn_b", "my_arm", "fedavg", "FedAvg"]).values()] == [
        "IBN-b",
        "my_arm",
        "fedavg",
        "FedAvg",
    ]


def test_tables_and_figures_have_the_printed_names(study):
    text = (study / "tables/unseen_sites.tex").read_text()
    named = re.findall(r"^(\S+) &", text, re.MULTILINE)
    assert named == ["Method", "FedAvg", "FedWIN", "IBN-b", r"my\_own", "Tent", "DeepAll"]
    assert r"Difference from\\FedAvg" in text and not re.search("fedavg|deepall", text)
    for stem in ("chart", "curves", "roc"):
        assert "FedWIN<" in (study / f"figures/{stem}.svg").read_text()
        content = (study / f"figures/{stem}.pdf").read_bytes()
        assert content.startswith(b"%PDF") and b"/Type3" not in content


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_they_compile_in_two_columns_and_stay_inside_the_margins(study):
    folder = study / "tables"
    extremes = "".join(scores(*size).latex() for size in [(1, 2), (1, 120), (15, 30), (3, 0)])
    document = (folder / "all.tex").read_text().replace(r"\end{document}", extremes + r"\end{document}")
    (folder / "paper.tex").write_text(document)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout[-2000:]
    assert not re.search("Overfull|Float too large|multiply", done.stdout)
