"""A site's gate, asked directly as a server would ask it."""

import copy
import dataclasses
import json

import pytest
import torch
from flwr.app import Context, RecordDict
from support import local_message

from fedwin import node, serve
from fedwin.clients.app import app as client_app
from fedwin.clients.handlers import HANDLERS
from fedwin.clients.policy import Policy, read_policy
from fedwin.clients.setup import Setup
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.protocol import (
    CALIBRATE,
    DESCRIBE,
    SCORE,
    TRAIN,
    TUNE,
    VALIDATE,
    Evaluation,
    Failure,
    Request,
    Update,
    decode,
    encode,
    pack,
)
from fedwin.methods import build_method, build_model, shared_weights

PLAIN = "privacy.secure_aggregation=false"


class Hospital:
    def __init__(self, kits, config):
        self.kits, self.folder, self.plan = kits, kits.site("a"), Plan.of(config, ["glaucoma", "normal"])
        setup = Setup("a", str(self.folder), config.data, device="cpu")
        self.context = Context(0, 0, setup.node_config(), RecordDict(), {})
        method = build_method(config.method)
        self.weights = pack(shared_weights(build_model(self.plan, method), method))

    def agrees(self, **keys):
        self.kits.set_policy("a", **keys)

    def ask(self, kind, settings=None, **header):
        plan = self.plan.to_dict()
        for key, value in (settings or {}).items():
            group, _, name = key.rpartition(".")
            (plan[group] if group else plan)[name] = value
        content = encode(Request(nonce="n", run="0" * 16, round=1, plan=json.dumps(plan)), self.weights)
        content["header"]["json"] = json.dumps(json.loads(content["header"]["json"]) | header)
        return client_app(local_message(content, kind), self.context)

    def refusal(self, kind, settings=None, **header):
        """The rule under which it refuses, or None if it answers."""
        reply = self.ask(kind, settings, **header)
        if reply.has_content():
            return None
        assert reply.error.code == Failure.REFUSED, (self.folder / "site.log").read_text()
        return reply.error.reason


@pytest.fixture
def site(make_kits, tmp_path, tiny):
    return Hospital(make_kits(tmp_path / "kits", "a", plain=True), compose(RunConfig, tiny))


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        ({"model._target_": "collections.OrderedDict"}, "settings"),
        ({"method.args": {"inner": {"_target_": "collections.OrderedDict"}}}, "settings"),
        ({"data.path": "elsewhere"}, "settings"),
        ({"model.pretrained": "resnet18.a1_in1k"}, "settings"),
        ({"train.lr": "fast"}, "settings"),
        ({"model.name": "collections.OrderedDict"}, "plug_ins"),
        ({"model.name": "hf-hub:timm/resnet18.a1_in1k", "model.args": {}}, "plug_ins"),
        ({"method.name": "base"}, "plug_ins"),
        ({"data.image_size": 1024}, "max_image_size"),
        ({"train.epochs": 1000}, "max_epochs"),
        ({"train.batch_size": 10**6}, "max_batch_size"),
        ({"model.args": {"widths": [2048] * 16}}, "max_parameters"),
        ({"model.args": {"widths": [8] * 5000}}, "settings"),
        ({"rounds": 10**6}, "max_rounds"),
        ({"method.bank": "per_site"}, "per_site_bank"),
        ({"data.val_fraction": 0.9}, "min_train_images"),
        ({}, None),
    ],
)
def test_the_default_policy_refuses_code_paths_and_excess(site, settings, rule):
    assert site.refusal(DESCRIBE, settings) == rule
    (entry,) = site.kits.audit("a")
    assert (entry["format"], entry["kind"], entry.get("error", {}).get("reason")) == (1, DESCRIBE, rule)


@pytest.mark.parametrize(
    "header",
    [{"round": 3}, {"run": "../../elsewhere"}, {"keep": [0] * 99}, {"decision": {"temperature": 0.0}}],
)
def test_an_impossible_header_is_refused(site, header):
    assert site.refusal(SCORE, **header) == "settings"


@pytest.mark.parametrize(
    ("policy", "settings", "rule"),
    [
        ({"expires": "2020-01-01"}, {}, "expires"),
        ({"expires": "2999-01-01"}, {}, None),
        ({"methods": ["fedwin"]}, {"method.name": "fedavg"}, "methods"),
        ({"per_site_bank": True}, {"method.bank": "per_site"}, None),
        ({"summaries": False}, {"method.bank": "per_site"}, None),
        ({"roles": ["evaluate"]}, {}, "roles"),
        ({"max_parameters": 11_000_000}, {"model.name": "resnet18", "model.args": {}}, "max_parameters"),
    ],
)
def test_a_policy_decides(site, policy, settings, rule):
    site.agrees(**policy)
    assert site.refusal(DESCRIBE, settings) == rule


def test_an_installed_plug_in_needs_the_policy_too(site, tmp_path, monkeypatch):
    package = tmp_path / "nets-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: nets\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[fedwin.models]\nours = fedwin.models:SmallNet\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert site.refusal(DESCRIBE, {"model.name": "ours"}) == "plug_ins"
    site.agrees(plug_ins=["ours"])
    assert site.refusal(DESCRIBE, {"model.name": "ours"}) is None


def test_the_unseen_flag_opens_nothing_beyond_the_policy(site):
    site.agrees(roles=["train"])
    assert site.refusal(SCORE, unseen=True) == "roles"
    site.agrees(roles=["evaluate"])
    for kind in (DESCRIBE, CALIBRATE, TRAIN, VALIDATE, TUNE):
        assert site.refusal(kind, unseen=True) == site.refusal(kind) == "roles"
    site.agrees(roles=["train", "evaluate"])
    assert site.refusal(DESCRIBE) is None
    assert site.refusal(SCORE, unseen=True) == "roles"
    assert site.refusal(SCORE, unseen=True, run="1" * 16) is None
    assert not (site.folder / "models").exists()


def test_a_site_that_only_predicts_keeps_the_model_and_sends_no_score(site):
    site.agrees(roles=["predict"])
    reply = decode(site.ask(SCORE, unseen=True).content, Evaluation)
    assert reply.header.sites == {"a": protocol.SiteEvaluation()}
    assert (site.folder / "models" / ("0" * 16) / "bundle.json").is_file()


def test_the_limit_on_rounds_counts_repeats_and_other_runs(site):
    site.agrees(max_rounds=2)
    assert [site.refusal(TRAIN) for _ in range(3)] == [None, None, "max_rounds"]
    assert site.refusal(TRAIN, run="1" * 16) == "max_rounds"
    assert site.refusal(VALIDATE, state_round=1) is None


def test_the_exit_holds_min_images_whatever_the_handler_does(site, monkeypatch):
    def careless(handler):
        def handle(ins):
            lax = copy.copy(ins)
            lax.policy = dataclasses.replace(ins.policy, min_images=1)
            return handler(lax)

        return handle

    for kind in (CALIBRATE, VALIDATE):
        monkeypatch.setitem(HANDLERS, kind, careless(HANDLERS[kind]))
    for least, leaves in ((10, True), (100, False)):
        site.agrees(min_images=least)
        assert bool(decode(site.ask(CALIBRATE).content, Update).statistics) == leaves
        scores = decode(site.ask(VALIDATE).content, Evaluation).header.sites["a"]
        assert (scores.site.loss is not None) == (scores.unseen.loss is not None) == leaves


def test_a_private_tensor_stops_at_the_exit(site, monkeypatch):
    def leak(ins):
        return protocol.Packet(Update(nonce="n"), {min(ins.learner.roles.private): torch.ones(1)})

    monkeypatch.setitem(HANDLERS, TRAIN, leak)
    assert site.ask(TRAIN).error.code == Failure.FAILED


def test_an_error_stays_in_the_site_log(site, monkeypatch):
    def fail(ins):
        raise OSError("patient-0042.dcm")

    monkeypatch.setitem(HANDLERS, DESCRIBE, fail)
    assert "patient" not in repr(site.ask(DESCRIBE)) + (site.folder / "audit.jsonl").read_text()
    assert "patient-0042.dcm" in (site.folder / "site.log").read_text()


def test_nothing_leaves_without_a_policy_or_an_audit_entry(site):
    (site.folder / "audit.jsonl").symlink_to("/dev/full")
    assert site.ask(DESCRIBE).has_error()
    (site.folder / "audit.jsonl").unlink()
    (site.folder / "policy.yaml").unlink()
    assert site.ask(DESCRIBE).has_error()


def test_a_dry_run_lists_further_terms(site, tiny, site_keys, tmp_path, capsys):
    assert serve.main([*tiny, "method=scaffold", PLAIN, "dry_run=true"]) == 0
    (tmp_path / "settings.json").write_text(capsys.readouterr().out)
    site.agrees(consents=["control_variates"])
    assert (
        node.main([f"kit={site.folder}", *site_keys, "dry_run=true", f"settings={tmp_path}/settings.json"])
        == 0
    )
    assert "control_variates of head.bias [2]" in capsys.readouterr().out


def test_a_dry_run_lists_what_would_leave_and_gives_the_hash_to_approve(
    site, tiny, site_keys, tmp_path, capsys
):
    assert serve.main([*tiny, PLAIN, "dry_run=true"]) == 0
    printed = capsys.readouterr()
    (tmp_path / "settings.json").write_text(printed.out)
    digest, before = printed.err.split()[-1], sorted(site.folder.iterdir())

    keys = [f"kit={site.folder}", *site_keys, "dry_run=true", f"settings={tmp_path / 'settings.json'}"]
    assert node.main(keys) == 0
    listing = capsys.readouterr().out
    assert sorted(site.folder.iterdir()) == before
    assert all(f"\n{kind}: " in listing for kind in protocol.KINDS) and "only the error" not in listing
    assert all(f"weight {name} " in listing for name in protocol.unpack(site.weights))
    assert "summary of a" in listing and digest in listing

    site.agrees(approved_config=digest, summaries=False)
    assert site.refusal(DESCRIBE) is None
    assert site.refusal(DESCRIBE, {"seed": 1}) == "approved_config"
    assert node.main(keys) == 0
    assert "summary of a" not in capsys.readouterr().out


def test_a_policy_file_is_read_as_written():
    assert read_policy(Policy(methods=["a: b"]).to_yaml().encode()) == Policy(methods=["a: b"])
    assert read_policy(b"format: 1\nexpires: 2030-01-31").expires == "2030-01-31"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("summaries: false", "no format number"),
        ("format: 2", "Upgrade fedwin"),
        ("format: 1\nroles: [all]", "must be 'train', 'evaluate' or"),
        ("format: 1\nexpires: soon", "YYYY-MM-DD"),
        ("format: 1\nmin_images: 0", "at least 1"),
        ("format: [", "not valid YAML"),
    ],
)
def test_a_mistake_in_a_policy_is_named(text, cause):
    with pytest.raises(UserError, match=cause):
        read_policy(text.encode())


def test_simulated_sites_pass_the_same_gate(simulate, tmp_path):
    with pytest.raises(UserError, match=r"hospital_02: its policy refuses the request \(max_rounds\)"):
        simulate(tmp_path / "refused", "policies.hospital_02.max_rounds=1")
    entry = json.loads((tmp_path / "refused/sites/hospital_02/audit.jsonl").read_text())
    assert entry["error"]["reason"] == "max_rounds"
    with pytest.raises(UserError, match="policies names nowhere"):
        simulate(tmp_path / "unknown", "policies.nowhere.summaries=false")
