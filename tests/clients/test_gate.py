"""What the gate admits, and what it says when the site cannot answer."""

import json
from typing import get_args

import pytest
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from support import local_message

from fedwin.clients.app import app as client_app
from fedwin.clients.client import Refusal
from fedwin.clients.disclosure import check_settings
from fedwin.clients.policy import Policy
from fedwin.clients.setup import Setup
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.federation.protocol import DESCRIBE, DataReport, Failure, Request, Rule, encode
from fedwin.flower import Hospital, add_hospital
from fedwin.runtime import grid
from fedwin.runtime.grid import SimulationGrid
from fedwin.runtime.pool import Pool, Worker
from fedwin.strategies.exchange import Exchange


def error_of(app, node_config):
    message = local_message(encode(Request(nonce="n", run="0" * 16, round=0, plan="{}")), DESCRIBE)
    error = app(message, Context(0, 0, node_config, RecordDict(), {})).error
    return error.code, error.reason


def test_no_text_leaves_a_site_whose_folder_is_unusable(tmp_path, caplog):
    (folder := tmp_path / "patient-0042").touch()
    add_hospital(with_hospital := ClientApp(), lambda _: Hospital("a", [], folder=folder))
    add_hospital(without := ClientApp(), lambda _: (folder / "scan.png").read_bytes())
    for app, node_config in (
        (client_app, Setup("a", str(folder)).node_config()),
        (with_hospital, {}),
        (without, {}),
    ):
        caplog.clear()
        assert error_of(app, node_config) == (Failure.FAILED, "see the site's log")
        assert "patient-0042" in caplog.text
    assert error_of(client_app, {"name": "a"}) == (Failure.FAILED, "see the site's log")


def test_the_server_blames_a_policy_only_for_one_of_its_keys(monkeypatch):
    exchange = Exchange(SimulationGrid([Setup("a")], Pool([Worker("cpu")])), "0" * 16, None)
    for rule in get_args(Rule):
        error = Error(Failure.REFUSED, rule)
        monkeypatch.setattr(grid, "client_app", lambda asked, _, error=error: Message(error, reply_to=asked))
        (reason,) = exchange.ask(DESCRIBE, 0, {"a": {}}, DataReport).reasons()
        assert reason.endswith(f"({rule})") and ("its policy refuses" in reason) == hasattr(Policy(), rule)


def test_an_error_is_audited_though_the_log_cannot_be_written(tmp_path):
    (tmp_path / "site.log").mkdir()
    error_of(client_app, Setup("a", str(tmp_path)).node_config())
    assert json.loads((tmp_path / "audit.jsonl").read_text())["error"]["code"] == Failure.FAILED


@pytest.mark.parametrize(
    ("side", "patch", "batch", "rule"),
    [
        (16, [16, 16, 17], 1, "max_image_size"),
        (16, [16, 16, 16], 512, "max_batch_size"),
        (512, [256, 256, 256], 32, "max_batch_size"),
        (16, [16, 16, 16], 8, None),
        (512, [96, 96, 16], 512, None),
    ],
)
def test_a_policys_sizes_hold_for_volumes(side, patch, batch, rule):
    keys = ["data.volumes.enabled=true", f"data.volumes.patch={patch}", f"train.batch_size={batch}"]
    plan = Plan.of(compose(RunConfig, [*keys, "data.image_size=16"]))
    policy = Policy(max_image_size=side, max_parameters=None, require_secure_aggregation=False)
    if rule is None:
        check_settings(plan, policy, trains=True)
    else:
        with pytest.raises(Refusal, match=rule):
            check_settings(plan, policy, trains=True)
