"""`fedwin adapt`, and a bundle as the start of a new run. All images are synthetic."""

import csv
import hashlib
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import fedwin
from fedwin.__main__ import main
from fedwin.errors import UserError
from fedwin.probes.adapting import moved
from fedwin.probes.solving import Probes
from fedwin.probes.sums import groups_of

SMALL = ["method=fedwin", "probe.enabled=false", "model.args.widths=[8,8,8]", "method.episodes.steps=2"]


def test_the_first_step_takes_the_sites_offset_out():
    old = Probes(torch.tensor([[-1.0, 0], [1, 0]]), torch.zeros(2))
    features = torch.tensor([[9.0, 0], [9, 0], [9, 0], [11, 0]])
    centred, own = moved(old, features, groups_of(np.array([0, 0, 0, 1]), 2), [2], [0, 1])
    # The centre is 10, halfway between the classes, however many images each has.
    assert centred.logits(features[2:]).tolist() == [[1, -1], [-1, 1]]
    # The ridge is 0.3 of the trace over 4 images, so a lead of 8 shrinks by 1 + 0.075.
    assert own.logits(features[3:])[0].tolist() == pytest.approx([-4 / 1.075, 4 / 1.075], abs=0.01)


def test_a_class_without_images_is_still_predicted():
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    features = torch.from_numpy(4 * np.eye(3, 8)[labels] + rng.normal(0, 0.5, (60, 8))).float()
    old, few = Probes(torch.eye(3, 8), torch.zeros(3)), np.flatnonzero(labels[:30] < 2)
    for probes in moved(old, features[few], groups_of(labels[few], 3), [8], [0, 0.25, 0.5]):
        assert (probes.logits(features[32::3]).argmax(1) == 2).all()
        assert (probes.logits(features[30:]).argmax(1).numpy() == labels[30:]).mean() > 0.9


def test_a_finding_with_one_kind_of_image_stays_as_it_is():
    old, features = Probes(torch.eye(2), torch.tensor([0.0, 3])), torch.tensor([[9.0, 1], [11, 2], [50, 3]])
    (new,) = moved(old, features, groups_of(np.array([[0, 0], [1, 0], [-1, 0]]), 2), [2], [0])
    assert new.logits(features).tolist() == [[-1, 4], [1, 5], [40, 6]]


def write_site(root, count, seed, names=("clear", "spot")):
    """A hospital at which the spot is blue, and every image has the red square that elsewhere is the spot."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels = rng.normal(120, 12, (32, 32, 3))
        pixels[10:22, 10:22] += [100, 0, 0] if number % 2 == 0 else [50, 0, 120]
        path = root / names[number % 2] / f"{number:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return root


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    root = tmp_path_factory.mktemp("odd")
    return write_site(root / "few", 16, 1), write_site(root / "rest", 20, 2)


@pytest.fixture(scope="module")
def network(common, tmp_path_factory):
    keys = [key for key in common if not key.startswith("probe.")]
    return fedwin.run(*keys, *SMALL, "train.epochs=3", out=tmp_path_factory.mktemp("run")).bundle


def accuracy(bundle, folder):
    paths = sorted(folder.glob("*/*.png"))
    found = fedwin.load(bundle).predict_many(paths)
    return np.mean([one.prediction == path.parent.name for one, path in zip(found, paths, strict=True)])


def digests(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


def adapt(bundle, path, out, **keys):
    return fedwin.adapt_bundle(bundle=bundle, data={"path": path}, out=out, **keys)


def evaluated(bundle, path, out):
    assert main(["evaluate", f"bundle={bundle}", f"data.path={path}", f"out={out}"]) == 0
    return json.loads((out / "summary.json").read_text())


def test_a_score_on_the_images_of_an_adaptation_says_so(probed, odd, tmp_path):
    adapt(probed().bundle, odd[0], tmp_path / "new")
    own, other = (str(evaluated(tmp_path / "new", path, tmp_path / path.name)["notes"]) for path in odd)
    assert "adapted to images of few" in own and "adapted" not in other


@pytest.mark.parametrize(("file", "site"), [("a/manifest.csv", ""), ("x/a.csv", ""), ("x/y.csv", "a")])
def test_a_manifest_is_known_as_the_site_that_trained(probed, images, tmp_path, file, site):
    rows = [["path", "label", "site"], *([p, p.parent.name, site] for p in images.glob("a/*/*.png"))]
    (tmp_path / file).parent.mkdir()
    with (tmp_path / file).open("w", newline="") as stream:
        csv.writer(stream).writerows(row if site else row[:2] for row in rows)
    summary = evaluated(probed().bundle, tmp_path / file, tmp_path / "out")
    assert summary["site"] == "a" and "A site called a trained this model" in str(summary["notes"])


def test_adapted_probes_work_on_the_hospitals_other_images(probed, odd, tmp_path, capsys):
    old, new = probed().bundle, tmp_path / "new"
    before = digests(old)
    assert main(["adapt", f"bundle={old}", f"data.path={odd[0]}", f"out={new}", "site=<b>x</b>"]) == 0
    said, card = capsys.readouterr().out, (new / "MODEL_CARD.md").read_text()
    assert "adapted to 16 labelled images at <b>x</b>" in said and "only a rough figure" in said
    assert "## Adapted to `<b>x</b>`" in card and "no differential privacy, and may reveal" in card
    assert accuracy(old, odd[1]) <= 0.5 and accuracy(new, odd[1]) >= 0.9
    assert digests(old) == before
    assert main(["evaluate", f"bundle={new}", f"data.path={odd[1]}", f"out={tmp_path / 'scores'}"]) == 0
    assert json.loads((tmp_path / "scores/summary.json").read_text())["score"] > 0.95


def test_the_old_model_is_kept_where_it_makes_no_mistake(probed, images, tmp_path):
    old = probed().bundle
    record = adapt(old, images / "new", tmp_path)
    assert record.changes == {} and record.before["auc"].value == 1
    assert fedwin.load(tmp_path).model_hash == fedwin.load(old).model_hash
    assert "## Left unchanged at `new`" in (tmp_path / "MODEL_CARD.md").read_text()


def test_a_network_is_fine_tuned(network, odd, tmp_path):
    with pytest.raises(UserError, match="has no probes"):
        adapt(network, odd[0], tmp_path, fine_tune=False)
    record = adapt(network, odd[0], tmp_path, updates=25)
    assert list(record.changes) == ["network"]
    assert record.after["auc"].value > record.before["auc"].value
    assert accuracy(tmp_path, odd[1]) >= accuracy(network, odd[1]) + 0.3


def manifest(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def test_bad_input_is_refused_with_its_cause(probed, odd, tmp_path):
    old, out, files = probed().bundle, tmp_path / "out", sorted(odd[0].glob("*/*.png"))
    rows = [[file, file.parent.name, number % 4] for number, file in enumerate(files)]
    cases = {
        "5 patients or more, and there are 4": manifest(
            tmp_path / "a.csv", ["path", "label", "patient"], rows
        ),
        "too few of spot": manifest(tmp_path / "b.csv", ["path", "label"], [row[:2] for row in rows[:10]]),
        "data.label_map": write_site(tmp_path / "renamed", 10, 3, ("cat", "dog")),
    }
    for cause, path in cases.items():
        with pytest.raises(UserError, match=cause):
            adapt(old, path, out)
    with pytest.raises(UserError, match="inside the bundle"):
        adapt(old, odd[0], old)
    with pytest.raises(UserError, match="nothing is overwritten"):
        adapt(old, odd[0], odd[1])
    assert not out.exists()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["probe", "fedwin_plus", "fedavg"])
def test_a_finding_that_the_hospital_does_not_record_is_not_lost(method, common, images, odd, tmp_path):
    def spot(file):
        return int(file.parent.name == "spot")

    files = sorted(images.glob("*/*/*.png"))
    rows = [[file, file.parts[-3], spot(file), 1 - spot(file)] for file in files]
    table = manifest(tmp_path / "all.csv", ["path", "site", "Spot", "Clear"], rows)
    keys = [key for key in common if method != "fedavg" or not key.startswith("probe.")]
    keys += [f"data.path={table}", "task=multilabel", "data.findings=[Spot,Clear]", f"method={method}"]
    old, new = fedwin.run(*keys, out=tmp_path / "run").bundle, tmp_path / "new"
    rows = [[file, spot(file)] for file in sorted(odd[0].glob("*/*.png"))]
    data = {"path": manifest(tmp_path / "few.csv", ["path", "Spot"], rows), "findings": ["Spot"]}
    if method == "fedavg":
        with pytest.raises(UserError, match="could forget Clear"):
            fedwin.adapt_bundle(bundle=old, data=data, out=new)
        return
    record = fedwin.adapt_bundle(bundle=old, data=data, out=new)
    assert record.lacking == ["Clear"] and record.after["auc"].value > 0.9 > record.before["auc"].value
    first, second = (load_file(folder / "weights.safetensors")["/probes/weight"] for folder in (old, new))
    assert torch.allclose(first[1], second[1]) and not torch.allclose(first[0], second[0])
    if method == "fedwin_plus":
        assert main(["export", f"bundle={new}", f"out={tmp_path / 'model.onnx'}"]) == 0


@pytest.mark.slow
def test_masks_are_fine_tuned(tmp_path):
    rng, rows = np.random.default_rng(0), {"a": [], "b": [], "odd": []}
    for site, number in ((site, number) for site in rows for number in range(10)):
        mask, top, left = np.zeros((32, 32), np.uint8), *rng.integers(2, 18, 2)
        mask[top : top + 12, left : left + 12] = 1
        pixels = rng.normal(120, 8, (32, 32, 3)) + mask[..., None] * (-90.0 if site == "odd" else 90.0)
        rows[site].append([tmp_path / f"{site}{number}.png", tmp_path / f"{site}{number}_mask.png", site])
        Image.fromarray(pixels.astype(np.uint8)).save(rows[site][-1][0])
        Image.fromarray(mask * 255).save(rows[site][-1][1])
    header = ["path", "mask", "site"]
    keys = ["task=segmentation", "data.image_size=32", "rounds=2", "workers=1", "model.args.widths=[8,8,8]"]
    table = manifest(tmp_path / "train.csv", header, rows["a"] + rows["b"])
    old = fedwin.run(*keys, f"data.path={table}", out=tmp_path / "run").bundle
    record = adapt(old, manifest(tmp_path / "few.csv", header, rows["odd"]), tmp_path / "new", updates=40)
    assert record.after["dice"].value > record.before["dice"].value + 0.1
    assert fedwin.load(tmp_path / "new").predict(rows["odd"][0][0]).mask.shape == (32, 32)


def test_a_run_starts_from_a_bundle_with_its_head(network, common, tmp_path, caplog):
    keys = [key for key in common if not key.startswith(("probe.", "data.image_size", "held_out"))]
    keys += ["held_out=[a]", f"model.pretrained={network}", "method.episodes.steps=2", "train.lr=1e-9"]
    started = fedwin.run(*keys, out=tmp_path).bundle
    old, new = (load_file(folder / "weights.safetensors") for folder in (network, started))
    filters = [name for name, tensor in old.items() if tensor.ndim == 4]
    assert all(torch.allclose(old[name], new[name], atol=1e-5) for name in [*filters, "head.weight"])
    assert fedwin.load(started).plan.data.image_size == 16
    assert "learnt from a site called a" in caplog.text


def test_another_method_and_other_classes_keep_the_backbone(network):
    old = load_file(network / "weights.safetensors")
    new = fedwin.network(f"model.pretrained={network}", "method=fedavg").state_dict()
    norm = next(name for name in old if name.endswith(".unseen.weight"))
    assert torch.equal(new[norm.replace(".unseen", "")], old[norm])
    assert all(torch.equal(new[name], tensor) for name, tensor in old.items() if tensor.ndim == 4)
    assert not torch.equal(new["head.weight"], old["head.weight"])
    with pytest.raises(UserError, match="brings its own network"):
        fedwin.network(f"model.pretrained={network}", "model=resnet18")
    with pytest.raises(UserError, match="does not fit this run's network"):
        fedwin.network(f"model.pretrained={network}", "model.args.widths=[8,8,16]")


def test_probes_offer_their_frozen_network(probed, backbone):
    own, started = (
        fedwin.network(key, "method=fedavg").state_dict()
        for key in (f"model.name={backbone}", f"model.pretrained={probed().bundle}")
    )
    assert own.keys() == started.keys() and all(torch.equal(own[name], started[name]) for name in own)


@pytest.mark.slow
def test_adapters_are_folded_into_the_start(common, backbone, tmp_path):
    keys = [key for key in common if not key.startswith(("probe.", "data.image_size"))] + ["method=fedavg"]
    old = fedwin.run(*keys, f"model.name={backbone}", "model.tune=lora", "train.lr=0.05", out=tmp_path / "a")
    keys += [f"model.pretrained={old.bundle}", "train.lr=1e-9"]
    image = Image.new("RGB", (28, 28), "red")
    for tune in ("full", "lora"):
        new = fedwin.run(*keys, f"model.tune={tune}", out=tmp_path / tune)
        found = (fedwin.load(run.bundle).predict(image).probabilities["spot"] for run in (old, new))
        assert next(found) == pytest.approx(next(found), abs=1e-3)


def test_retrieval_says_that_it_leaves_the_probes_out(probed, common, tmp_path, capsys):
    people = tmp_path / "people"
    for name in ("query/0001_c1s1_000001_00", "bounding_box_test/0001_c2s1_000002_00"):
        (people / name).parent.mkdir(parents=True)
        Image.new("L", (64, 128), 100).save(people / f"{name}.jpg")
    keys = ["method=fedavg", "probe.enabled=true", "model.args.widths=[8,8,8]"]
    both = fedwin.run(*common, *keys, out=tmp_path / "run").bundle
    assert "probes take no part" in str(evaluated(both, people, tmp_path / "a")["notes"])
    assert main(["evaluate", f"bundle={probed().bundle}", f"data.path={people}", f"out={tmp_path / 'b'}"])
    assert "method=probe trains none" in capsys.readouterr().err
