"""The manual's commands and Python snippets, as they are printed."""

import ast
import csv
import re
import runpy
import shlex
import shutil
import sys
import textwrap
from pathlib import Path
from unittest.mock import create_autospec

import pytest
import torch
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from support import write_sites
from torchvision.models import resnet18

import fedwin
from fedwin import __main__, nn
from fedwin.configs.command_schema import StudyConfig
from fedwin.configs.compose import read_arguments
from fedwin.configs.hub import Card, Published
from fedwin.configs.resume import compose_study
from fedwin.configs.schema import MethodConfig, RunConfig
from fedwin.files import write_json
from fedwin.store.run_folder import Roster, RunFolder
from fedwin.workflows.study.design import arm_configs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A sentence may show only the keys that it is about.
LEFT_OUT = {
    "node dry_run=true": ["kit=KIT"],
    "predict bundle=d/models/RUN_ID": ["images=DIR"],
    "predict bundle=MODEL site_state=FOLDER": ["images=DIR"],
    "provision out=kits": ["add=[d]"],
}
SHORTER = ["rounds=1", "workers=1", "data.image_size=16", "model.args.widths=[8,8,8]"]


def test_the_tutorial(tmp_path, monkeypatch):
    text = (ROOT / "docs" / "tutorial.md").read_text()
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for program, *arguments in map(shlex.split, lines):
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(ROOT / arguments[0])
            continue
        if "rounds=20" in arguments:
            arguments = [key for key in arguments if key != "rounds=20"] + SHORTER
        assert __main__.main(arguments) == 0, arguments

    promised = re.findall(r"`(runs/[\w./]+)", text)
    assert len(promised) > 4 and [path for path in promised if not Path(path).exists()] == []
    with Path("runs/predictions.csv").open() as file:
        assert len(list(csv.DictReader(file))) == len(list(Path("runs/eyes/west").glob("*/*.png")))


def blocks(text, *languages):
    fenced = re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(code) for language, code in fenced if language in languages]


def commands():
    """Each command that has keys, in a block or within a sentence, as its page and its arguments."""
    for page in PAGES:
        text = page.read_text()
        lines = "".join(blocks(text, "sh", "bash", "console")).replace("\\\n", " ").splitlines()
        prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        lines += [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]
        for line in lines:
            if found := re.match(r"(?:python -m )?fedwin[ .](\w+ [^>]*=[^>]*)", line.strip()):
                yield pytest.param(shlex.split(found[1], comments=True), id=f"{page.stem}: {found[1]:.50}")


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A folder with what the commands' placeholders name: a run and a study to resume."""
    home = tmp_path_factory.mktemp("manual")
    for name in ("RUN", "runs/first"):
        RunFolder(home / name).start(RunConfig(), Roster({}, [], simulated=True))
    write_json(home / "STUDY/study.json", {"format": 1, "given": {}})
    return home


@pytest.mark.parametrize("arguments", list(commands()))
def test_a_command_fits_its_schema(arguments, stand_ins, monkeypatch, capsys):
    monkeypatch.chdir(stand_ins)
    monkeypatch.setattr(sys, "path", list(sys.path))
    # What the hub would say of a model's weights is not the manual's.
    monkeypatch.setattr("fedwin.configs.defaults.look_up", lambda model, chose_weights: Card())
    monkeypatch.setattr(Published, "card", lambda self: Card())
    monkeypatch.setattr(Published, "sha256", lambda self: "0" * 64)
    command, *keys = (argument.replace("=ε", "=4") for argument in arguments)
    needed = LEFT_OUT.get(" ".join(arguments), [])
    assert __main__.main([command, *keys, *needed, "--cfg"]) == 0, capsys.readouterr().err
    if command == "study":
        assert arm_configs(compose_study(StudyConfig, read_arguments(StudyConfig, keys)))


def run_snippets(page, **names):
    """Run a page's Python blocks in order, with `names` for what the page leaves to its reader."""
    for code in blocks((ROOT / "docs" / page).read_text(), "python"):
        exec(compile(code, page, "exec"), names)
    return names


def test_every_page_with_python_has_a_test():
    pages = {page.stem for page in PAGES if blocks(page.read_text(), "python")}
    assert pages == {"data", "flower", "gpu", "layers", "python"}


def test_the_readers_snippet(tmp_path):
    (tmp_path / "north_p1_ill_0.png").touch()
    [row] = run_snippets("data.md")["read"](tmp_path)
    assert (row["site"], row["patient"], row["label"]) == ("north", "p1", "ill")


def test_the_graphs_snippet():
    method = run_snippets("gpu.md")["Ramp"](MethodConfig())
    method.start_round(torch.nn.Linear(1, 1))
    assert method.strength == 0.5


def test_the_layers_snippet():
    images = torch.rand(2, 3, 128, 128)
    other = nn.convert(resnet18(num_classes=5), "fedwin", image_size=128)
    names = run_snippets(
        "layers.md",
        resnet18=resnet18,
        cross_entropy=torch.nn.functional.cross_entropy,
        batches=[images],
        images=images,
        labels=torch.tensor([0, 4]),
        other_summary=nn.summarise(other, [images]),
    )
    assert names["loss"].isfinite()


def test_the_flower_snippet_defines_both_apps():
    """It needs a federation to run, so only its calls are checked against the signatures."""
    apps = {"client_app": ClientApp(), "server_app": ServerApp()}
    names = run_snippets("flower.md", **apps)
    [code] = blocks((ROOT / "docs/flower.md").read_text(), "python")
    strategy = create_autospec(names["FedWin"], instance=True)
    stand_ins = {name: create_autospec(names[name]) for name in ("FedWin", "Hospital")}
    stand_ins["FedWin"].return_value = strategy
    names |= stand_ins | dict.fromkeys(("dataset", "make_net", "KIT", "SERVER_KIT"))
    names["main"](None, None)
    hospital = next(node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Lambda))
    eval(ast.unparse(hospital), names)(None)
    assert strategy.save_bundle.called and stand_ins["Hospital"].called


def test_the_python_apis_snippets(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_sites(tmp_path / "images", {site: {"ill": 8, "well": 8} for site in ("north", "south", "west")})
    shutil.copy(next(tmp_path.glob("images/north/ill/*")), "scan.png")
    run, run_study = fedwin.run, fedwin.run_study
    monkeypatch.setattr(fedwin, "run", lambda *keys, **more: run(*keys, *SHORTER, **more))
    fewer = {"held_out": ["north"], "seeds": [0], "resamples": 100}
    monkeypatch.setattr(fedwin, "run_study", lambda *keys, **more: run_study(*keys, *SHORTER, **more | fewer))
    names = run_snippets("python.md")
    assert names["found"].prediction in ("ill", "well") and Path("why.png").is_file()
    assert len(names["study"].results) == 2
    names["Printer"]().log_round(3, {"validation/auc": 0.5})
    assert capsys.readouterr().out.endswith("3 0.5\n")
