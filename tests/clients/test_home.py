"""What a hospital takes home. Server and nodes are in this process, and no node is simulated."""

import dataclasses
import hashlib
import html
import json
import shutil

import pytest
import safetensors.torch
import torch
from browser import MARKUP, open_page
from support import tap, write_sites

import fedwin
from fedwin import node, predict, provision
from fedwin.analysis.gain import gains_of
from fedwin.clients.folder import SiteFolder
from fedwin.clients.home import write_report
from fedwin.clients.plain_words import NOISY, READABLE, SUMMED, what_left
from fedwin.clients.policy import POLICY, Policy
from fedwin.clients.setup import Setup
from fedwin.configs.compose import compose
from fedwin.configs.data_schema import DataConfig
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.federation import protocol
from fedwin.files import csv_text
from fedwin.runtime.grid import SimulationGrid
from fedwin.runtime.pool import Pool, Worker
from fedwin.store.run_folder import Roster, RunFolder
from fedwin.store.site_runs import SiteRun
from fedwin.strategies import delivery
from fedwin.strategies.attendance import Attendance
from fedwin.strategies.rounds import run_rounds
from fedwin.workflows.run import run_simulation

KEYS = ["data.image_size=32", "data.val_fraction=0.5", "rounds=1", "device=cpu", "min_sites=1"]
SMALL = ["method=fedavg", "model=small", "model.args.widths=[8,8,8]"]


class Nodes:
    """North and south train, and west is held out."""

    def __init__(self, root):
        names, self.root = ("north", "south", "west"), root
        data = write_sites(root / "data", {name: {"ill": 20, "well": 20} for name in names})
        self.setups = [
            Setup(name, str(root / name), DataConfig(path=str(data / name)), device="cpu") for name in names
        ]
        for name in names:
            self.agrees(name)

    def agrees(self, name, **keys):
        SiteFolder(self.root / name).write(POLICY, Policy(**keys).to_yaml().encode())

    def run(self, name, *keys, **roster):
        folder, clients = RunFolder(self.root / name), {"north": ["north"], "south": ["south"]}
        folder.start(compose(RunConfig, [*KEYS, *keys]), Roster(clients, ["west"], simulated=False, **roster))
        return self.resume(folder)

    def resume(self, folder):
        run_rounds(SimulationGrid(self.setups, Pool([Worker("cpu")])), folder, Attendance())
        return folder

    def model(self, name, folder):
        return self.root / name / "models" / folder.roster().run_id


@pytest.fixture
def nodes(tmp_path):
    return Nodes(tmp_path)


def sent_to(seen, name):
    """The names of the tensors in each request that brings the model."""
    return [set(one.request.weights) for one in seen if (one.client, one.kind) == (name, protocol.BUNDLE)]


def weights(bundle):
    return (bundle / "weights.safetensors").read_bytes()


def test_each_site_keeps_the_model_and_learns_nothing_of_the_others(nodes, monkeypatch):
    seen = tap(monkeypatch)
    nodes.agrees("south", roles=["train"])
    run = nodes.run("first", *SMALL)
    for name in ("north", "west"):
        kept = nodes.model(name, run)
        assert weights(kept) == weights(run.bundle)
        assert fedwin.load(kept).model_hash == fedwin.load(run.bundle).model_hash
        assert {path.name for path in kept.iterdir()} == {path.name for path in run.bundle.iterdir()}
        assert "south" not in (kept / "bundle.json").read_text() + (kept / "MODEL_CARD.md").read_text()
        assert (
            f"{run.summary()['sites'][name]['score']:.3f}" in (nodes.root / name / "report.html").read_text()
        )
    assert sent_to(seen, "west") == sent_to(seen, "south") == [set()]
    assert not nodes.model("south", run).exists()
    assert "No model was kept" in (nodes.root / "south/report.html").read_text()
    assert run.undelivered() == []


def test_an_earlier_model_is_never_lost(nodes):
    first = nodes.run("first", *SMALL)
    second = nodes.run("second", *SMALL, "seed=1")
    assert weights(nodes.model("north", first)) == weights(first.bundle) != weights(second.bundle)
    assert len(list((nodes.root / "north/runs").glob("*/report.html"))) == 2

    again = nodes.run("again", *SMALL, "seed=2", run_id=first.roster().run_id)
    for name in ("north", "west"):
        kept = nodes.model(name, first)
        assert weights(kept) == weights(again.bundle)
        aside = kept.with_name(f"{kept.name}-{fedwin.load(first.bundle).model_hash}")
        assert weights(aside) == weights(first.bundle)


@pytest.mark.slow
def test_frozen_weights_come_again_only_to_a_site_that_has_lost_them(nodes, backbone, monkeypatch):
    seen, deliver = tap(monkeypatch), delivery.deliver

    def lose_and_deliver(server, folder):
        shutil.rmtree(nodes.root / "south/backbones")
        shutil.rmtree(nodes.root / "south/frozen")
        assert server.roles.frozen
        frozen.update(server.roles.frozen)
        deliver(server, folder)

    frozen = set()
    monkeypatch.setattr("fedwin.strategies.rounds.deliver", lose_and_deliver)
    run = nodes.run("run", *SMALL, "model.tune=head", "probe.enabled=true", f"probe.model={backbone}")
    (_, north), (_, south) = sent_to(seen, "north"), sent_to(seen, "south")
    assert not north & frozen and not any(name.startswith("/backbone") for name in north)
    assert south > north | frozen and any(name.startswith("/backbone") for name in south)
    assert weights(nodes.model("north", run)) == weights(nodes.model("south", run)) == weights(run.bundle)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"head.bias": torch.ones(2)}, "does not have the SHA-256"),
        ({"head.bias": torch.full((2,), torch.nan)}, "holds NaN"),
        ({"../../policy.yaml": torch.ones(1)}, "unexpected tensor"),
    ],
)
def test_a_model_that_fails_its_checks_is_not_kept(nodes, monkeypatch, caplog, change, cause):
    run = nodes.run("run", *SMALL)
    description = delivery.read_description(run.bundle / "bundle.json")
    spoilt = delivery.read_tensors(run.bundle, description)[0] | change
    if "SHA" not in cause:
        digest = hashlib.sha256(safetensors.torch.save(spoilt)).hexdigest()
        description = description.model_copy(update={"weights_sha256": digest})
    shutil.rmtree(nodes.root / "north/models")
    run.store_undelivered(["north"])
    with monkeypatch.context() as patch:
        patch.setattr(delivery, "read_description", lambda _: description)
        patch.setattr(delivery, "read_tensors", lambda *_: (spoilt, None))
        nodes.resume(run)
    assert cause in (nodes.root / "north/site.log").read_text()
    assert not list((nodes.root / "north").glob("models/*")) and run.undelivered() == ["north"]
    assert "north has not received the model: it cannot use the model that it was sent" in caplog.text


@pytest.mark.slow
def test_a_site_gets_an_earlier_model_after_a_private_run_and_new_images(nodes):
    first = nodes.run("first", *SMALL)
    private = nodes.run("private", *SMALL[1:], "method=group_norm", "privacy.epsilon=8")
    assert weights(nodes.model("north", private)) == weights(private.bundle)
    assert NOISY in (nodes.root / "north/report.html").read_text()
    shutil.rmtree(nodes.model("north", first))
    (nodes.root / "data/north/ill/scan0.png").unlink()
    first.store_undelivered(["north"])
    nodes.resume(first)
    assert weights(nodes.model("north", first)) == weights(first.bundle)


def stored(folder, name, method, ill, well, time="1", paths=None, role="train"):
    """A run whose ill and well images got these probabilities of being ill."""
    keys = compose(RunConfig, ["method=fedavg"])
    keys = dataclasses.replace(keys, method=dataclasses.replace(keys.method, name=method))
    run = SiteRun.at_node(folder, name, MARKUP, role, Plan.of(keys, [MARKUP, "well"]), time)
    labels, chances = [MARKUP] * len(ill) + ["well"] * len(well), [*ill, *well]
    rows = [
        [path, label, MARKUP if chance > 0.5 else "well", chance, 1 - chance]
        for path, label, chance in zip(paths or range(len(labels)), labels, chances, strict=True)
    ]
    header = ["path", "label", "prediction", f"p_{MARKUP}", "p_well"]
    run.store(csv_text(header, rows[::-1] if method == "local" else rows))
    return run


def test_the_gain_is_paired_and_needs_the_same_images(tmp_path):
    ill, well = [0.9] * 15 + [0.1] * 5, [0.2] * 20  # 15 of 20 rank above every well image
    run = stored(tmp_path, "federated", "fedavg", ill, well)
    stored(tmp_path, "other images", "local", ill, well, "9", paths=range(1, 41))
    stored(tmp_path, "other labels", "local", ill[1:], [0.9, *well], "9")
    stored(tmp_path, "held out", "fedavg", ill, well, role="unseen")
    assert gains_of(run, run.table()) == []

    stored(tmp_path, "same", "local", ill, well, "2")
    (same,) = gains_of(run, run.table())
    assert same.together.low < same.together.value == 0.75 < same.together.high
    assert (same.gain.value, same.gain.low, same.gain.high) == (0, 0, 0)

    local = stored(tmp_path, "worse", "local", [0.9] * 7 + [0.1] * 13, well, "3")
    (gain,) = gains_of(run, run.table())
    assert (gain.local.run, gain.alone.value, gain.gain.value) == ("worse", 0.35, pytest.approx(0.4))
    # It is the mean of 8 ones and 12 zeros: 0.4, give or take 1.96 sqrt(0.4 * 0.6 / 20).
    assert (gain.gain.low, gain.gain.high) == pytest.approx((0.185, 0.615), abs=0.03)
    assert [(one.federated.run, one.gain) for one in gains_of(local, local.table())] == [
        ("federated", gain.gain)
    ]

    (tmp_path / "runs/same/run.json").write_text("{")
    write_report(run, [tmp_path / "report.html"])
    text = open_page(tmp_path / "report.html").text
    assert f"{MARKUP}: your results" in text and f"{MARKUP}, well" in text
    assert "+0.400" in text and "The federated model does better here" in text

    stored(tmp_path, "no better", "fedavg", [0.9] * 7 + [0.1] * 13, well, "2")
    write_report(local, [tmp_path / "report.html"])
    page = (tmp_path / "report.html").read_text()
    assert "Run no better: These images do not show a clear difference" in page
    assert "Run federated: The federated model does better here" in page


def test_the_report_warns_of_a_model_that_gives_one_answer(tmp_path):
    for name, well, warned in (("blind", 0.6, True), ("seeing", 0.4, False)):
        write_report(stored(tmp_path, name, "fedavg", [0.9], [well]), [tmp_path / "report.html"])
        assert ("one answer for every image" in (tmp_path / "report.html").read_text()) == warned


def test_damaged_scores_leave_the_rest_of_the_report(tmp_path):
    run = stored(tmp_path, "run", "fedavg", [0.9], [0.1])
    run.scores.write_text("path\n1,2")
    write_report(run, [tmp_path / "report.html"])
    page = (tmp_path / "report.html").read_text()
    assert "is damaged" in page and "What left this hospital" in page


def test_the_plain_words_follow_the_log():
    def entry(kind, weights=(), statistics=(), **header):
        return {"kind": kind, "bytes": 10, "header": header, "weights": weights, "statistics": statistics}

    log = [
        entry("train", ["w"], train_loss=None),
        entry("train", ["masked"], ["masked"], train_loss=0.5),
        entry("train", ["masked"], {"masked": [20]}),  # only the number that checks the masks
        entry("query.future"),
        entry("query.future"),
        entry("query.overview"),
        {"kind": "train", "error": {"code": 101, "reason": "max_rounds"}},
    ]
    found = what_left(log)
    assert (found.messages, found.size) == (6, 50)
    assert [(what[:19], how, count) for (what, how), count in found.contents.items()] == [
        ("The model's weights", READABLE, 1),
        ("The model's weights", SUMMED, 2),
        ("Means and spreads o", SUMMED, 1),
        ("The mean training l", READABLE, 1),
        ("Replies of the kind", READABLE, 2),
        ("Outside any run, fo", READABLE, 1),
        ("A refusal or a fail", READABLE, 1),
    ]


def test_simulated_sites_get_reports_and_share_one_bundle(tiny, tmp_path):
    run = run_simulation(compose(RunConfig, [*tiny, "method=fedavg", "rounds=1", f"out={tmp_path}"]))
    assert list(tmp_path.rglob("weights.safetensors")) == [run.bundle / "weights.safetensors"]
    for name, site in run.summary()["sites"].items():
        page = html.unescape((run.site(name) / "report.html").read_text())
        sent = [json.loads(line) for line in (run.site(name) / "audit.jsonl").read_text().splitlines()]
        assert f"<b>{site['score']:.3f}</b>" in page and f"records {len(sent)} message" in page
        assert str(run.bundle) in page and "synthetic data" in page and ".png" not in page
        assert ("The model's weights after training" in page) == (site["role"] == "train")


def test_a_kits_readme_gives_a_dry_run_that_leads_with_a_summary(tmp_path, monkeypatch, capsys):
    assert provision.main(["sites=[a]", "host=127.0.0.1", "port=9092", f"out={tmp_path}"]) == 0
    assert "fedwin serve kit=." in (tmp_path / "server/README.md").read_text()
    monkeypatch.chdir(tmp_path / "sites/a")
    command = next(
        line for line in (tmp_path / "sites/a/README.md").read_text().splitlines() if "dry_run" in line
    ).split()
    keys = compose(RunConfig, [*SMALL, "rounds=7", "data.image_size=32", "privacy.secure_aggregation=true"])
    (tmp_path / "settings.json").write_text(Plan.of(keys).to_json())
    data = write_sites(tmp_path, {"images": {"ill": 12, "well": 12}}) / "images"
    capsys.readouterr()
    arguments = [key.replace("DIR", str(data)) for key in command[2:]]
    assert node.main([*arguments, "device=cpu", f"settings={tmp_path / 'settings.json'}"]) == 0
    summary = capsys.readouterr().out.partition("Every message, in full")[0]
    assert summary.startswith("Summary for a.") and len(summary.split()) < 300
    assert all(text in summary for text in ("127.0.0.1:9092", "7 rounds", SUMMED, Plan.of(keys).digest()))


def concerns_in(bundle):
    return json.loads((bundle / "bundle.json").read_text())["training"]["concerns"]


def test_a_concern_at_one_site_reaches_the_others_without_its_name(nodes, monkeypatch, tmp_path):
    monkeypatch.setattr("fedwin.store.summary.predicts_one_class", lambda _, __, sites: sites == ["south"])
    for module in ("clients.home", "reports.hospital_page"):
        monkeypatch.setattr(f"fedwin.{module}.has_one_answer", lambda _: False)
    run = nodes.run("run", *SMALL)
    assert concerns_in(run.bundle) == ["The model gives one answer for every image at south."]
    model, images = nodes.model("west", run), nodes.root / "data/west/ill"
    assert predict.main([f"bundle={model}", f"images={images}", f"out={tmp_path}/p.csv", "device=cpu"]) == 0
    cards = [nodes.model(name, run) / "MODEL_CARD.md" for name in ("north", "west")]
    for file in (*cards, nodes.root / "north/report.html", tmp_path / "p.html"):
        text = file.read_text()
        assert "one answer for every image at one or more hospitals" in text and "south" not in text

    local = nodes.run("local", *SMALL[1:], "method=local")
    assert [len(concerns_in(nodes.model(name, local))) for name in ("north", "south")] == [0, 1]


def test_a_local_run_and_a_federated_one_give_the_gain(nodes):
    federated = nodes.run("federated", *SMALL[1:], "method=fedwin")
    local = nodes.run("local", *SMALL[1:], "method=local")
    assert fedwin.load(nodes.model("north", federated), site_state=nodes.root / "north").in_site_view
    together, alone = (run.summary()["sites"]["north"]["score"] for run in (federated, local))
    assert f"{together - alone:+.3f}" in (nodes.root / "north/report.html").read_text()
    assert weights(nodes.model("north", local)) != weights(nodes.model("south", local))
    assert local.undelivered() == []
