"""examples/study.ipynb, from a folder of images to a study's table and a prediction."""

import ast
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support import write_sites

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def notebook_with(settings):
    notebook = nbformat.read(EXAMPLES / "study.ipynb", 4)
    [cell] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    cell.source += f"\n{settings}"
    return notebook


def test_its_cells_on_a_small_folder(tmp_path, monkeypatch):
    images = write_sites(tmp_path / "images", {site: {"ill": 8, "well": 8} for site in "abc"})
    keys = {"rounds": 1, "seeds": [0], "held_out": ["c"], "resamples": 100, "workers": 1}
    keys |= {"data.image_size": 32, "model.args.widths": [8, 8, 8]}
    settings = f"images, out, keys = Path({str(images)!r}), Path({str(tmp_path / 'study')!r}), {keys}"
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    monkeypatch.setattr("logging.Logger.setLevel", lambda *_: None)
    names, shown = {}, []
    for cell in notebook_with(settings).cells:
        if cell.cell_type == "code":
            *body, last = ast.parse(cell.source).body
            exec(ast.unparse(body), names)
            shown.append((eval if isinstance(last, ast.Expr) else exec)(ast.unparse(last), names))
    table, chart, probabilities, explanation = (value for value in shown if value is not None)
    assert table.loc["c"].to_dict() == names["study"].results.set_index("method")["score"].to_dict()
    assert sorted(table) == ["fedavg", "fedwin"] and chart.width > explanation.width > explanation.height
    assert list(probabilities) == ["ill", "well"] and sum(probabilities.values()) == pytest.approx(1)


@pytest.mark.slow
def test_it_runs_in_a_kernel_on_the_images_that_it_draws(tmp_path):
    settings = f"images, out = Path({str(tmp_path / 'images')!r}), Path({str(tmp_path / 'study')!r})"
    notebook = notebook_with(settings + "\nkeys |= {'rounds': 1, 'held_out': ['west']}")
    NotebookClient(notebook, resources={"metadata": {"path": EXAMPLES}}).execute()
    assert "image/png" in notebook.cells[-1].outputs[-1].data
    assert "at west is labelled" in notebook.cells[-3].outputs[0].text
