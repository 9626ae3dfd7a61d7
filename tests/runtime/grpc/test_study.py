"""Studies and checks at three real nodes over TLS. Sums are secure, as they are by default."""

import csv
import json
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from browser import MARKUP, open_page
from forking import Forks
from PIL import Image
from support import write_sites

from fedwin import check, node, study
from fedwin.files import csv_text

NAMES = ["a", "b", "c"]
KEYS = ["rounds=2", "device=cpu", "data.image_size=16", "data.val_fraction=0.4", "model.args.widths=[8,8,8]"]
KEYS += ["train.batch_size=8", "train.epochs=2", "train.lr=0.05", "min_contributors=2"]
SMALL = [*KEYS, "methods=[fedavg,group_norm]", "seeds=[0]", "held_out=[a,c]", "group_by=ward"]
OVERLAP = "overlapping_sums"
ILL = {"a": 40, "b": 30, "c": 44}  # of 80 images


def write_site(root, name):
    """Two images a patient. Half lie in each ward, whose names are for the pages to keep as text."""
    rng, rows = np.random.default_rng(ord(name)), []
    (root / name).mkdir(parents=True)
    for index in range(80):
        ill = index < ILL[name]
        pixels = rng.integers(0, 160, (16, 16, 3))
        pixels[4:12, 4:12, 0] += int(np.clip(rng.normal(30 + 30 * ill, 20), 0, 95))
        Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"scan{index}.png")
        ward = ("east", MARKUP)[index // 2 % 2]
        rows.append(
            [f"{name}/scan{index}.png", name, "ill" if ill else "well", f"{name}-id{index // 2}", ward]
        )
    return rows


@pytest.fixture(scope="module")
def consortium(tmp_path_factory, make_kits):
    folder = tmp_path_factory.mktemp("consortium")
    kits, data = make_kits(folder / "kits", *NAMES), folder / "data"
    rows = [row for name in NAMES for row in write_site(data, name)]
    (data / "manifest.csv").write_text(csv_text(["path", "site", "label", "patient", "ward"], rows))
    for name in NAMES:
        kits.set_policy(name, group_by=["ward"], consents=[OVERLAP])
    with Forks(folder) as processes:

        def start(name, path=data):
            keys = [f"kit={kits.site(name)}", f"data.path={path}", "heartbeat=10", "device=cpu"]
            nodes[name] = processes.fedwin("node", *keys)

        nodes = {}
        for name in NAMES:
            start(name)
        at_nodes = [f"kit={kits.server}", "wait=200"]
        yield SimpleNamespace(
            kits=kits, data=data, nodes=nodes, start=start, processes=processes, at_nodes=at_nodes
        )


@pytest.fixture
def policies(consortium):
    """Change sites' policies for one test."""
    paths = [consortium.kits.site(name) / "policy.yaml" for name in NAMES]
    before = [path.read_text() for path in paths]
    yield consortium.kits.set_policy
    for path, text in zip(paths, before, strict=True):
        path.write_text(text)


def estimates(folder):
    table = pd.read_csv(
        folder / "tables/estimates.csv", keep_default_na=False, na_values={"low": "", "high": ""}
    )
    return table.set_index(["method", "metric", "site"]).sort_index()


def scores(folder):
    with (folder / "results.csv").open() as file:
        return {
            (row["method"], row["held_out"], row["seed"]): float(row["score"]) for row in csv.DictReader(file)
        }


def simulated(consortium, out, keys):
    arguments = [f"data.path={consortium.data}", "privacy.secure_aggregation=true", "workers=1", f"out={out}"]
    assert study.main([*keys, *arguments]) == 0
    return out


def approval(capsys, keys):
    assert study.main([*keys, "dry_run=true"]) == 0
    printed = capsys.readouterr()
    return printed.out, re.search("approved_config: ([0-9a-f]{64})", printed.err)[1]


def test_an_approved_study_outlasts_a_killed_node_and_gives_the_simulations_results(
    consortium, policies, tmp_path, capsys
):
    _, digest = approval(capsys, SMALL)
    for name in NAMES:
        policies(name, approved_config=digest)
    out = tmp_path / "study"
    server = consortium.processes.fedwin("study", *consortium.at_nodes, *SMALL, f"out={out}")
    server.expect(r"\[1/4\]")
    consortium.nodes["b"].expect("train", consortium.nodes["b"].output.count("train") + 1)
    consortium.nodes["b"].kill()
    consortium.start("b")
    assert server.wait() == 0, server.output
    assert "not ranked: a training site failed" not in server.output

    twin = simulated(consortium, tmp_path / "twin", SMALL)
    verdict = r"The best method at unseen sites is \w+, with a mean AUC of [\d.]+"
    assert re.search(verdict, " ".join(capsys.readouterr().out.split()))[0] in " ".join(server.output.split())
    assert scores(out) == pytest.approx(scores(twin), abs=1e-6)
    real, expected = estimates(out), estimates(twin)
    assert list(real.index) == list(expected.index)
    assert f"group/{MARKUP}" in real.index.get_level_values("metric")
    np.testing.assert_allclose(real["value"], expected["value"], atol=1e-5)
    # Other resamples give nearly the same intervals.
    np.testing.assert_allclose(real[["low", "high"]], expected[["low", "high"]], atol=0.06)
    assert (out / "tables/data.csv").read_text() == (twin / "tables/data.csv").read_text()

    sent = "".join((consortium.kits.site(name) / "audit.jsonl").read_text() for name in NAMES)
    assert '"draws"' in sent
    assert not re.search("scan|-id", sent)
    assert not list(out.rglob("scores.csv"))
    for page in (out / "report.html", out / "runs/fedavg/a/seed_0/report.html"):
        text = open_page(page).text
        assert all(
            part in text for part in ("ROC curves", "Confusion matrices", "95%", "overlapping", MARKUP)
        )

    # A finished study needs no node, and the approval covers nothing else.
    assert study.main([f"resume={out}", "wait=0"]) == 0
    assert study.main([f"resume={out}", "wait=200", "seeds=[0,1]"]) == 1
    assert "(approved_config)" in capsys.readouterr().err


@pytest.mark.slow
def test_a_whole_study_resumes_after_its_server_and_a_held_out_node_are_killed(consortium, tmp_path):
    keys, out = [*KEYS, "methods=[fedavg,fedwin]", "seeds=[0,1]"], tmp_path / "study"
    server = consortium.processes.fedwin("study", *consortium.at_nodes, *keys, "grace=1", f"out={out}")
    server.expect(r"\[2/12\]")
    consortium.nodes["b"].kill()  # it is held out next
    server.expect("The run will be resumed")
    consortium.start("b")
    server.expect(r"\[5/12\].*(?s:.*)Round")
    server.kill()
    first = (out / "runs/fedavg/a/seed_0/summary.json").stat().st_mtime_ns
    again = consortium.processes.fedwin("study", f"resume={out}")
    assert again.wait() == 0, again.output
    assert (out / "runs/fedavg/a/seed_0/summary.json").stat().st_mtime_ns == first
    assert scores(out) == pytest.approx(scores(simulated(consortium, tmp_path / "twin", keys)), abs=1e-6)
    assert len(scores(out)) == 12


@pytest.mark.slow
def test_masks_probes_and_privacy_each_have_their_study(make_kits, backbone, tmp_path):
    kits = make_kits(tmp_path / "kits", *NAMES)
    keys = [f"kit={kits.server}", "wait=200", "rounds=1", "seeds=[0]", "device=cpu", "data.image_size=32"]
    keys += ["data.val_fraction=0.4", "model.args.widths=[8,8,8]"]
    own = ["data.synthetic.min_images=40", "data.synthetic.max_images=44", "device=cpu"]

    def held(name, *more):
        assert study.main([*keys, *more, f"out={tmp_path / name}"]) == 0
        return estimates(tmp_path / name)

    with Forks(tmp_path) as processes:
        for name in NAMES:
            processes.fedwin("node", f"kit={kits.site(name)}", *own)
        masks = held("masks", "task=segmentation", "methods=[fedavg]", "held_out=[a]")
        assert masks.loc["fedavg", "dice", "a"][["low", "high"]].notna().all()
        kits.set_policy("a", require_secure_aggregation=False)  # it lets the server read its terms anyway
        for name in "bc":
            kits.set_policy(name, consents=[OVERLAP])
        probes = held("probes", "methods=[probe]", f"probe.model={backbone}", "held_out=[a,b]")
        assert probes.loc["probe", "auc", ""][["low", "high"]].notna().all()
        kits.set_policy("a", max_epsilon=3)
        private = held("private", *PRIVATE, "seeds=[0,1]", "protocol=fixed", "held_out=[c]")
    assert private["low"].isna().all()
    assert not list((tmp_path / "private").rglob("evidence/*"))
    assert "withheld" in open_page(tmp_path / "private/report.html").text
    assert json.loads((tmp_path / "private/study.json").read_text())["sites"]["a"]["images"] is None


PRIVATE = ["methods=[group_norm]", "compare_to=group_norm", "privacy.epsilon=2"]


@pytest.mark.parametrize(
    ("policy", "keys", "rule"),
    [
        ({"roles": ["train"]}, [], "roles"),
        ({"min_summed_sites": 3}, [], "min_summed_sites"),
        ({"methods": ["fedavg"]}, [], "methods"),
        ({"group_by": []}, [], "group_by"),
        ({"consents": []}, [], OVERLAP),
        ({}, PRIVATE, "private_images"),
        (
            {"max_epsilon": 2.5, "consents": [OVERLAP, "expose_private_images"]},
            [*PRIVATE, "seeds=[0,1]"],
            "max_epsilon",
        ),
    ],
)
def test_a_study_that_a_policy_would_stop_halfway_never_starts(
    consortium, policies, tmp_path, capsys, policy, keys, rule
):
    policies("c", **policy)
    assert study.main([*consortium.at_nodes, *SMALL, *keys, f"out={tmp_path}"]) == 1
    assert re.search(rf"c: .*\({rule}\)", capsys.readouterr().err)
    assert not (tmp_path / "runs").exists()


def test_an_approval_is_no_consent_to_overlapping_sums(consortium, policies, tmp_path, capsys):
    policies("b", approved_config=approval(capsys, SMALL)[1], consents=[])
    assert study.main([*consortium.at_nodes, *SMALL, f"out={tmp_path}"]) == 1
    assert "needs consents: [overlapping_sums]" in " ".join(capsys.readouterr().err.split())
    assert consortium.kits.audit("b")[-1]["error"]["reason"] == OVERLAP


def test_the_rounds_of_every_fold_count_against_max_rounds(consortium, policies, tmp_path, capsys):
    ledger = consortium.kits.site("b") / "ledger.json"
    used = json.loads(ledger.read_text())["updates_sent"] if ledger.exists() else 0
    policies("b", max_rounds=used + 7)  # it trains for two rounds in each of four runs
    assert study.main([*consortium.at_nodes, *SMALL, f"out={tmp_path}"]) == 1
    assert "b: its policy refuses the request (max_rounds)" in capsys.readouterr().err
    assert "8 more are asked for" in (consortium.kits.site("b") / "site.log").read_text()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["methods=[fedavg,pooled]"], "pooled is for simulation only"),
        (["methods=[fedavg,ga]"], "Secure aggregation cannot serve"),
        (["protocol=train_on_one", "held_out=[]"], "Secure aggregation cannot serve"),
        (["data.sites=[a,c,z]"], "z: no such site"),
        (["data.path=."], "each hospital reads its own images"),
    ],
)
def test_a_study_that_the_server_cannot_hold_is_refused_before_it_listens(
    make_kits, tmp_path, capsys, keys, cause
):
    kits = make_kits(tmp_path / "kits", *NAMES)
    assert study.main([f"kit={kits.server}", "wait=0", *SMALL, *keys, f"out={tmp_path / 'study'}"]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_nodes_dry_run_prints_the_studys_hash(consortium, policies, tmp_path, capsys):
    settings, digest = approval(capsys, SMALL)
    (tmp_path / "study.json").write_text(settings)
    policies("a", approved_config=digest)
    keys = [f"kit={consortium.kits.site('a')}", f"data.path={consortium.data}", "dry_run=true"]
    assert node.main([*keys, f"settings={tmp_path / 'study.json'}"]) == 0
    printed = "".join(capsys.readouterr().out.split())
    assert digest in printed
    assert '"error"' not in printed


def test_a_check_tabulates_the_nodes_and_withholds_small_counts(consortium, policies, capsys):
    policies("b", min_images=31)  # over its 30 ill images, which the other class's count would give away
    policies("c", report_counts=False)
    assert check.main([*consortium.at_nodes, "format=json"]) == 0
    report, withheld = json.loads(capsys.readouterr().out), {"ill": None, "well": None}
    assert report["sites"] == {
        "a": {"images": 80, "classes": {"ill": 40, "well": 40}, "patients": 40},
        "b": {"images": 80, "classes": withheld, "patients": 40},
        "c": {"images": None, "classes": withheld, "patients": None},
    }
    assert report["problems"] == []
    assert consortium.kits.audit("a")[-1]["header"]["site"]["classes"] == {"ill": 40, "well": 40}


def test_a_check_names_problems_and_no_file_patient_or_unshared_class(make_kits, tmp_path, capsys):
    held = {"a": {"ill": 12, "well": 14}, "b": {"ill": 11, "well": 11}, "c": {"ill": 12, "Jane Roe": 12}}
    kits, data = make_kits(tmp_path / "kits", *held, "absent"), write_sites(tmp_path / "data", held)
    (data / "a/ill/twin.png").write_bytes((data / "a/well/scan0.png").read_bytes())
    (data / "b/ill/Jane Roe.png").write_text("no image")
    with Forks(tmp_path) as processes:
        nodes = {
            name: processes.fedwin(
                "node", f"kit={kits.site(name)}", f"data.path={data / name}", "data.skip_bad=true"
            )
            for name in held
        }
        for each in nodes.values():
            each.expect("Waiting for")
        assert check.main([f"kit={kits.server}", "wait=4", "strict=true"]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert "a 13 14 b 11 11" in printed
    for problem in (
        "absent: it is not connected",
        "a: it has duplicate images under different labels",
        "b: some images cannot be read",
        "c: it has a class name that no other site has",
    ):
        assert problem in printed
    sent = "".join((kits.site(name) / "audit.jsonl").read_text() for name in held)
    assert not re.search("Jane|png", printed + sent)
    assert "Jane Roe" in nodes["c"].output


@pytest.mark.slow
def test_sites_that_train_alone_send_no_tensor_and_learn_their_gain(consortium, tmp_path):
    keys = [*KEYS, "methods=[local,fedavg]", "seeds=[0]", "held_out=[c]", "data.positive_class=ill"]
    keys += ["group_by=[ward]", "prevalence=0.02"]
    server = consortium.processes.fedwin("study", *consortium.at_nodes, *keys, f"out={tmp_path / 'study'}")
    assert server.wait() == 0, server.output
    run = tmp_path / "study/runs/local/all/seed_0"
    run_id = json.loads((run / "run.json").read_text())["run_id"]
    sent = [entry for entry in consortium.kits.audit("a") if entry.get("run") == run_id]
    assert sent and not any(entry["weights"] for entry in sent)
    assert all(entry["statistics"] in ({}, {"masked": [20]}) for entry in sent)  # a masked constant
    assert (consortium.kits.site("a") / "models" / run_id).is_dir() and not (run / "model").exists()
    twin = simulated(consortium, tmp_path / "twin", keys)
    real, expected = (pd.read_csv(folder / "tables/gain.csv") for folder in (tmp_path / "study", twin))
    np.testing.assert_allclose(real["gain"], expected["gain"], atol=1e-5)
    np.testing.assert_allclose(
        real[["gain low", "gain high"]], expected[["gain low", "gain high"]], atol=0.06
    )
    text = open_page(tmp_path / "study/report.html").text
    assert all(part in text for part in ("training alone", "Reliability", "gap in AUC", "PPV", MARKUP))
