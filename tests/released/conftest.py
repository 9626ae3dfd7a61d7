"""What release 0.1.0 stored and offered. `e96c842/README.md` says what must hold."""

import shutil
from pathlib import Path

import pytest


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A copy of the release's files, as the working folder."""
    copy = shutil.copytree(Path(__file__).parent / "e96c842", tmp_path / "released")
    monkeypatch.chdir(copy)
    return copy
