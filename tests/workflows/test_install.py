"""The package, installed away from the checkout. Its dependencies are this environment's."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PIP = [
    sys.executable,
    "-m",
    "pip",
    "install",
    "-q",
    "--no-deps",
    "--no-index",
    "--no-build-isolation",
    "--target",
]


def run(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files_under(folder):
    paths = (
        path for path in (folder / "fedwin").rglob("*") if path.is_file() and "__pycache__" not in path.parts
    )
    return {path.relative_to(folder).as_posix() for path in paths}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, ROOT)
    return next(dist.glob("*.tar.gz")), next(dist.glob("*.whl"))


def test_the_top_level_links_are_in_neither_archive(built):
    sdist, wheel = built
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"fedwin"}
        assert files_under(ROOT) <= set(archive.namelist())
    with tarfile.open(sdist) as archive:
        assert not {name.split("/")[1] for name in archive.getnames()} & {"strategies", "clients", "configs"}


def test_the_wheel_runs_the_main_job(built, tiny, tmp_path):
    run(*PIP, tmp_path / "site", built[1])
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert run(sys.executable, "-c", "import fedwin; print(fedwin.__file__)", **options).startswith(
        str(tmp_path)
    )
    run(tmp_path / "site" / "bin" / "fedwin", "simulate", *tiny, **options)
    [summary] = tmp_path.glob("runs/*/summary.json")
    assert json.loads(summary.read_text())["unseen_mean"] is not None


@pytest.mark.skipif(
    not ((ROOT / ".git").exists() and shutil.which("git")), reason="this is not a git checkout"
)
def test_a_git_url_installs_every_committed_file(tmp_path):
    run(*PIP, tmp_path, f"git+{ROOT.as_uri()}")
    committed = run("git", "ls-tree", "-r", "--name-only", "HEAD", "fedwin", cwd=ROOT).splitlines()
    assert files_under(tmp_path) == set(committed)
    usage = run(
        tmp_path / "bin" / "fedwin", "simulate", "--help", env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert "num_clients=7" in usage
