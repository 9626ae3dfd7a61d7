"""What fedwin writes is private, and what it reads or is asked for is bounded."""

import hashlib
import json
import os
import shutil
import tracemalloc
from urllib.error import URLError

import pytest
import torch
from flwr.app import Error
from PIL import Image

from fedwin import __main__
from fedwin.clients.audit import AUDIT, record_error
from fedwin.clients.folder import SiteFolder
from fedwin.errors import UserError, os_errors
from fedwin.federation import tensors
from fedwin.files import append_line, read_small, read_tensor_file, write_atomically


@pytest.fixture(scope="module")
def work(simulate, tmp_path_factory):
    """A run and its predictions, made under a umask that hides nothing."""
    root, umask = tmp_path_factory.mktemp("work"), os.umask(0)
    try:
        simulate(root / "run", "method=fedavg", "rounds=1")
        Image.new("RGB", (32, 32)).save(root / "image.png")
        keys = [f"bundle={root}/run/model", f"images={root}/image.png", f"out={root}/said/predictions.csv"]
        assert __main__.main(["predict", *keys]) == 0
        (root / "said/.again.partial").touch(0o666)
        write_atomically(root / "said/again", "after a crash")
        write_atomically(root / "said/patient/picture.png", b"")
        append_line(root / "said/log", b"line\n")
    finally:
        os.umask(umask)
    return root


def test_only_their_owner_reads_the_files(work):
    written = [path for path in (work / "run").rglob("[!.]*") if path.is_file()]
    written += [work / "said", *(work / "said").rglob("*")]
    assert {"scores.csv", "checkpoint.safetensors", "audit.jsonl"} <= {path.name for path in written}
    assert [path for path in written if path.stat().st_mode & 0o077] == []


def spoil(path, how):
    path.parent.mkdir(exist_ok=True)
    if how == "pipe":
        path.unlink(missing_ok=True)
        os.mkfifo(path)
    elif how == "huge":
        path.touch()
        os.truncate(path, 8 * 2**30)  # it takes no room
    else:
        nested = b'{"format":1,"a":' + b"[" * 10**5 + b"]" * 10**5 + b"}"
        path.write_bytes(len(nested).to_bytes(8, "little") * (path.suffix != ".json") + nested)


@pytest.mark.parametrize("how", ["pipe", "huge", "nested"])
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("data/dataset.json", "check data.path=data data.volumes.enabled=true"),
        ("run/model/bundle.json", "predict bundle=run/model images=image.png"),
        ("run/model/weights.safetensors", "predict bundle=run/model images=image.png"),
        ("run/checkpoint.safetensors", "simulate resume=run"),
        ("run/status.json", "status run=run"),
        ("start.safetensors", "simulate model.pretrained=start.safetensors {tiny}"),
        ("start.pth", "simulate model.pretrained=start.pth {tiny}"),
    ],
    ids=lambda text: text.split()[0],
)
def test_an_endless_file_is_refused_by_name(work, tiny, tmp_path, monkeypatch, capsys, name, command, how):
    monkeypatch.chdir(shutil.copytree(work, tmp_path / "copy"))
    (tmp_path / "copy/run/summary.json").unlink()
    spoil(tmp_path / "copy" / name, how)
    assert __main__.main(command.format(tiny=" ".join(tiny)).split()) == 1
    assert name in capsys.readouterr().err


def test_a_long_file_of_tensors_is_read_whole(tmp_path):
    content = tensors.dump({"format": 1}, {"a": torch.ones(5_000_000), "b": torch.ones(3)})
    (tmp_path / "a").write_bytes(content)
    assert read_tensor_file(tmp_path / "a") == content


def test_brackets_in_text_are_no_nesting(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([{"a": '\\"' + "[{" * 99}] * 99))
    assert read_small(path) == path.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("threads=100000", "threads=100000 must be at most"),
        ("model.args.widths=[100000]", "model.args.widths"),
        ("model=vit_base model.pretrained=false model.args.depth=1000000000", "model.args.depth"),
        ("method.episodes.images=1000000000", "method.episodes.images"),
        ("method.episodes.steps=1000000000", "method.episodes.steps"),
        ("data.volumes.patch=[512,512,512]", "data.volumes.patch"),
        ("train.epochs=1000000000", "train.epochs"),
        ("rounds=1000000000", "rounds"),
        ("--multirun seed=range(1000000000)", "seed=range"),
        ("--multirun seed=shuffle(range(1000000000))", "seed=shuffle"),
        ("--multirun seed=range(999) rounds=range(1,999) train.epochs=range(1,999)", "Sweep fewer"),
        ("hydra.run.dir=somewhere", "out="),
    ],
)
def test_a_setting_that_cannot_be_met_is_refused_by_name(arguments, named, capsys):
    assert __main__.main(["simulate", "--cfg", "job", *arguments.split()]) == 1
    assert named in capsys.readouterr().err


@pytest.mark.parametrize("line", ["rounds:\xa03", "rounds\xa0: 3", "rounds: \u202f3", "\xa0\xa0rounds: 3"])
def test_a_no_break_space_is_named(line, tmp_path, capsys):
    (path := tmp_path / "keys.yaml").write_text(f"held_out: [St\xa0Anne]  # a\xa0name\n{line}\n", "utf-8")
    assert __main__.main(["simulate", f"config={path}"]) == 1
    assert "line 2 has a no-break" in capsys.readouterr().err


@pytest.mark.parametrize("width", [10, 300_000])
def test_a_message_reads_only_the_end_of_the_audit_log(tmp_path, width):
    last = json.dumps({"previous": "0" * width}).encode() + b"\n"
    with (tmp_path / AUDIT).open("wb") as log:
        log.seek(500 * 2**20)
        log.write(b"\n" + last)
    tracemalloc.start()
    record_error(SiteFolder(tmp_path), "train", None, Error(1, "why"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with (tmp_path / AUDIT).open("rb") as log:
        log.seek(500 * 2**20 + 1 + len(last))
        assert json.loads(log.read())["previous"] == hashlib.sha256(last).hexdigest() and peak < 5 * 2**20


def test_a_failure_without_a_system_cause_gives_its_own():
    with pytest.raises(UserError, match=r"Cannot fetch: .*no route"), os_errors("Cannot fetch"):
        raise URLError("no route")
