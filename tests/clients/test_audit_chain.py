"""The audit log's chain of hashes, and `fedwin audit`."""

import hashlib
import json
from pathlib import Path

import pytest
from flwr.app import Error

from fedwin import audit as command
from fedwin.clients.audit import record_error
from fedwin.clients.folder import SiteFolder

RELEASED = (Path(__file__).parents[1] / "released/e96c842/site/audit.jsonl").read_bytes()


def append(log, count):
    for number in range(count):
        record_error(SiteFolder(log.parent), "train", None, Error(100, f"reason {number}"))


@pytest.fixture
def log(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def verify(log, capsys):
    def run(*more):
        status = command.main([f"log={log.parent}", *more])
        return status, "".join(capsys.readouterr())

    return run


def test_each_line_holds_the_hash_of_the_one_before(log, verify):
    append(log, 3)
    lines = log.read_bytes().splitlines(keepends=True)
    hashes = [hashlib.sha256(line).hexdigest() for line in [b"", *lines]]
    assert [json.loads(line)["previous"] for line in lines] == hashes[:3]
    status, text = verify()
    assert (status, text.split()[-1]) == (0, hashes[3])


@pytest.mark.parametrize(
    ("change", "where"),
    [
        (lambda a, b, c, d: [a, b.replace(b"train", b"other"), c, d], "between lines 2 and 3"),
        (lambda a, b, c, d: [a, b[:40], c, d], "between lines 1 and 3"),
        (lambda a, b, c, d: [a, c, d], "between lines 1 and 2"),
        (lambda a, b, c, d: [a, c, b, d], "between lines 1 and 2"),
        (lambda a, b, c, d: [a, b, b'{"kind":"train"}', c, d], "between lines 2 and 4"),
        (lambda a, b, c, d: [c, d], "line 1 follows a line that is missing"),
    ],
)
def test_a_change_is_found(log, verify, change, where):
    append(log, 4)
    log.write_bytes(b"\n".join(change(*log.read_bytes().splitlines())))
    status, text = verify()
    assert status == 1 and where in text


def test_released_lines_are_accepted_and_the_next_line_vouches_for_them(log, verify):
    log.write_bytes(RELEASED)
    status, text = verify()
    assert status == 0 and f"vouches for: {len(RELEASED.splitlines())}." in text
    append(log, 2)
    assert json.loads(log.read_bytes().splitlines()[-2])["previous"] == hashlib.sha256(RELEASED).hexdigest()
    assert verify(f"head={text.split()[-1]}")[0] == 0
    log.write_bytes(log.read_bytes().replace(b'"round":0', b'"round":9', 1))
    assert verify()[0] == 1


def test_a_crash_and_other_line_ends_break_nothing(log, verify):
    append(log, 2)
    log.write_bytes(log.read_bytes()[:-30])
    append(log, 1)
    status, text = verify()
    assert status == 0 and "after a crash: line 2." in text
    log.write_bytes(log.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert verify() == (0, text)
    append(log, 1)
    assert verify()[0] == 0


def test_only_an_earlier_head_shows_a_log_that_was_cut_and_continued(log, verify):
    append(log, 3)
    head = verify()[1].split()[-1]
    log.write_bytes(log.read_bytes().splitlines(keepends=True)[0])
    append(log, 4)
    assert verify()[0] == 0
    status, text = verify(f"head={head}")
    assert status == 1 and "never had the head" in text


def test_what_is_no_log_does_not_verify(log, verify):
    assert "There is no file" in verify()[1]
    log.write_text("some text\n")
    assert verify() == (1, f"Error: {log} holds no line of an audit log.\n")
