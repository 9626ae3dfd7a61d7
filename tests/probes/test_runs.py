import csv
import json
import shutil
import stat

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load, load_file, save_file
from support import tap

import fedwin
from fedwin import evaluate, export
from fedwin.configs.resume import compose_run
from fedwin.configs.schema import RunConfig
from fedwin.data import read_image, to_tensor
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.probes.backbone import Backbone, fetch_weights
from fedwin.store.bundle.files import save_bundle

PLUS = ("method=fedwin_plus", "model.args.widths=[8,8,8]")


def probes_of(run):
    return {
        name: t for name, t in load_file(run.bundle / "weights.safetensors").items() if "/probes/" in name
    }


def audited(run, site, kind):
    lines = (run.folder / "sites" / site / "audit.jsonl").read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]


@pytest.fixture
def passes(monkeypatch):
    """The sizes of the batches that any frozen network is run on."""
    sizes, forward = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda self, x: sizes.append(len(x)) or forward(self, x))
    return sizes


def test_probes_learn_and_tell_what_to_expect(probed, images):
    run = probed()
    found = run.summary["probes"]
    assert run.summary["method"] == "probe" and run.summary["unseen_mean"] > 0.95
    assert {
        site: (each["images"], each["left_out"]) for site, each in found["episodes"].items()
    } == dict.fromkeys("abc", (40, True))
    assert len(found["probes"]) == 10 and sum(p["weight"] for p in found["probes"].values()) == pytest.approx(
        1
    )
    fedwin.run(resume=run.folder)
    for page in ((run.folder / "report.html").read_text(), (run.bundle / "MODEL_CARD.md").read_text()):
        assert "block 3, centre deviation" in page and f"{found['episodes']['a']['score']:.3f}" in page
    assert [list(entry["statistics"]) for entry in audited(run, "a", protocol.SUMS)] == [["a"]]
    assert not audited(run, "a", protocol.TRAIN) and not audited(run, "new", protocol.SUMS)

    bundle = fedwin.load(run.bundle)
    assert bundle.predict(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).unfamiliar
    assert np.mean([one.unfamiliar for one in bundle.predict_many([*images.glob("new/*/*")])]) <= 0.1


@pytest.mark.parametrize(
    "keys", ["pooled=true", "privacy.secure_aggregation=true", "workers=2", "held_out=[] data.sites=[a,b,c]"]
)
def test_the_probes_are_the_same_however_the_sums_are_added(probed, keys):
    torch.testing.assert_close(probes_of(probed(*keys.split())), probes_of(probed()), atol=1e-5, rtol=1e-5)


def test_a_probe_is_the_pooled_one_however_the_images_are_divided(probed):
    alike = "probe.features=last", "data.val_fraction=0", "min_images=1"
    found = [probes_of(probed(*alike, keys)) for keys in ("num_clients=8", "pooled=true")]
    directions = [
        each["/probes/weight"] / each["/probes/weight"].norm() for each in found
    ]  # less calibration
    torch.testing.assert_close(*directions)


def test_under_secure_aggregation_no_site_sends_its_own_sums(common, tmp_path, monkeypatch):
    seen = tap(monkeypatch)
    fedwin.run(*common, "method=probe", "privacy.secure_aggregation=true", out=tmp_path)
    sent = [each.reply.statistics for each in seen if each.kind == protocol.SUMS]
    assert len(sent) == 3 and all(list(each) == ["masked"] for each in sent)


def test_features_cost_one_pass_whatever_the_fold_seed_or_file_name(common, images, tmp_path, passes):
    keys = [*common, "method=probe", f"data.cache={tmp_path / 'cache'}"]
    first = fedwin.run(*keys, out=tmp_path / "first")
    assert sum(passes) == 160
    files = [path for path in (tmp_path / "cache" / "features").rglob("*") if path.suffix != ".lock"]
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in files)

    moved = shutil.copytree(images, tmp_path / "moved")
    (moved / "a/spot/01.png").rename(moved / "a/spot/renamed.png")
    fedwin.run(
        *keys, f"data.path={moved}", "held_out=[a]", "seed=1", "probe.features=last", out=tmp_path / "b"
    )
    assert sum(passes) == 160

    damaged = next(path for path in files if path.is_file())
    damaged.write_bytes(bytes(damaged.stat().st_size))
    assert probes_of(fedwin.run(*keys, out=tmp_path / "c"))["/probes/weight"].equal(
        probes_of(first)["/probes/weight"]
    )
    assert sum(passes) == 161


def test_a_policy_without_summaries_withholds_the_sums(probed):
    run = probed("policies.a.summaries=false")
    assert [entry["statistics"] for entry in audited(run, "a", protocol.SUMS)] == [{}]
    assert run.summary["concerns"] == ["The probes are solved without a, whose sums were not sent."]
    nobody = [f"policies.{site}.summaries=false" for site in "abc"]
    with pytest.raises(UserError, match="There can be no probes"):
        probed(*nobody)
    network = probed(*PLUS, *nobody)
    assert network.summary["probes"] is None and fedwin.load(network.bundle).preprocessing.image_size == 16


def test_one_training_site_uses_its_validation_images(probed):
    (episode,) = probed("held_out=[b,c,new]").summary["probes"]["episodes"].values()
    assert (episode["images"], episode["left_out"]) == (12, False) and episode["score"] > 0.9


def test_a_class_that_one_site_alone_has_is_learnt_and_a_tiny_one_stays_there(
    common, images, tmp_path, monkeypatch
):
    root, rng = shutil.copytree(images, tmp_path / "images"), np.random.default_rng(0)
    for label, count in (("dark", 12), ("rare", 2)):
        (root / "a" / label).mkdir()
        for number in range(count):
            Image.fromarray(rng.integers(0, 40, (32, 32, 3), np.uint8)).save(
                root / "a" / label / f"{number}.png"
            )
    seen, classes = tap(monkeypatch), "data.classes=[clear,dark,rare,spot]"
    run = fedwin.run(
        *common,
        "method=probe",
        f"data.path={root}",
        classes,
        "policies.a.min_class_images=3",
        out=tmp_path / "run",
    )
    sums = next(
        each.reply.statistics["a"] for each in seen if (each.client, each.kind) == ("a", protocol.SUMS)
    )
    assert sums[:6].tolist() == [1, 36, 14, 8, 0, 14]
    assert (
        run.summary["probes"]["episodes"]["a"]["score"] > 0.9
        and "cannot tell rare" in run.summary["concerns"][0]
    )
    assert fedwin.load(run.bundle).predict(root / "a/dark/0.png").prediction == "dark"


def test_probes_serve_findings_beside_any_network(probed, images, tmp_path):
    with (manifest := tmp_path / "findings.csv").open("w", newline="") as file:
        rows = [
            [
                path,
                path.parts[-3],
                int(path.parent.name == "spot"),
                "" if path.parts[-3] == "b" else int(path.stem) // 20,
            ]
            for path in sorted(images.rglob("*.png"))
        ]
        csv.writer(file).writerows([["path", "site", "Spot", "Late"], *rows])
    task = f"data.path={manifest}", "task=multilabel", "data.findings=[Spot,Late]"
    run = probed(*task, "method=fedavg", "probe.enabled=true", "model.args.widths=[8,8,8]")
    assert run.summary["method"] == "fedavg" and run.summary["sites"]["new"]["metrics"]["auc/Spot"] > 0.95


def test_fedwin_plus_is_fedwins_network_averaged_with_the_probes(probed, images, tmp_path):
    run, files = probed(*PLUS), sorted(images.glob("new/*/*"))
    alone = probed("method=fedwin", PLUS[1], "probe.enabled=false")
    stored = load_file(run.bundle / "weights.safetensors")
    assert all(stored[name].equal(t) for name, t in load_file(alone.bundle / "weights.safetensors").items())

    def chances(folder, **keys):
        return np.array(
            [one.probabilities["spot"] for one in fedwin.load(folder, **keys).predict_many(files)]
        )

    share = run.summary["probes"]["network_share"]
    parts = share * chances(alone.bundle) + (1 - share) * chances(probed().bundle)
    np.testing.assert_allclose(chances(run.bundle), parts, atol=2e-3)  # the network's pixels are rounded

    with (run.folder / "sites/new/scores.csv").open() as file:
        np.testing.assert_allclose(
            chances(run.bundle), [float(r["p_spot"]) for r in csv.DictReader(file)], atol=1e-4
        )
    assert np.abs(chances(run.bundle, site_state=run.folder / "sites/a") - parts).max() < share
    assert evaluate.main([f"bundle={run.bundle}", f"data.path={images / 'new'}", f"out={tmp_path}"]) == 0
    assert json.loads((tmp_path / "summary.json").read_text())["score"] == run.summary["unseen_mean"]


def test_the_whole_is_exported_and_its_map_finds_the_spot(probed, images, tmp_path):
    import onnxruntime

    bundle, spot = fedwin.load(probed(*PLUS).bundle), images / "new/spot/01.png"
    assert export.main([f"bundle={bundle.folder}", f"out={tmp_path / 'model.onnx'}"]) == 0
    pixels, said = read_image(spot, bundle.preprocessing)[None], bundle.predict(spot)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    chances, distance = session.run(None, {"images": pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255})
    np.testing.assert_allclose(
        [*chances[0], *distance], [*said.probabilities.values(), said.distance], atol=1e-4
    )

    assert bundle.explain(spot).width > 3 * 384  # the image, the network's map and the probes'
    heat = (
        bundle.explainer()
        .cams["The probes' map"]
        .maps(to_tensor(pixels, "cpu")[0], torch.tensor([[-1.0, 1]]))
    )
    assert heat[0, 1:3, 1:3].sum() > 0.8 * heat.sum()


def test_a_bundle_whose_probes_do_not_fit_is_refused(probed, tmp_path):
    bundle = fedwin.load(probed().bundle)
    tensors = load_file(bundle.folder / "weights.safetensors")
    for name in ("/probes/bias", "/backbone/embeddings.cls_token"):
        save_bundle(tmp_path, bundle.plan, tensors | {name: torch.zeros(7)}, None, bundle.decision)
        with pytest.raises(UserError, match="do not fit the architecture"):
            fedwin.load(tmp_path)


@pytest.mark.parametrize(("name", "probes"), [("test_resnet", 4), ("test_convnext", 13), ("test_vit", 13)])
def test_any_of_timms_networks_serves(probed, tmp_path, name, probes):
    import timm

    torch.manual_seed(0)
    save_file(timm.create_model(name).state_dict(), weights := tmp_path / "weights.safetensors")
    run = probed(f"probe.model={name}", f"probe.pretrained={weights}", "probe.image_size=64")
    assert len(run.summary["probes"]["probes"]) == probes and run.summary["unseen_mean"] > 0.9


def test_the_real_default_network_is_the_published_one():
    from transformers import AutoModel

    settings = compose_run(RunConfig, {"method": "probe"}).probe
    try:
        weights = load(fetch_weights(settings))
    except UserError as error:
        if "Cannot fetch" not in str(error):
            raise
        pytest.skip("facebook/dinov2-small cannot be fetched")
    image, theirs = torch.randn(1, 3, 224, 224), AutoModel.from_pretrained("facebook/dinov2-small").eval()
    with torch.no_grad():
        ours, hidden = (
            Backbone(settings, weights)(image),
            theirs(image, output_hidden_states=True).hidden_states,
        )
        torch.testing.assert_close(
            ours[:, :384], theirs.layernorm(hidden[6])[:, 1:].mean(1), atol=1e-4, rtol=0
        )
        torch.testing.assert_close(ours[:, -768:-384], theirs.layernorm(hidden[12])[:, 0], atol=1e-3, rtol=0)
