"""`model.tune` through whole runs: what learns, what travels, and what is stored."""

import hashlib
import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support import identical, tap, weights_of

import fedwin
from fedwin.clients.client import Refusal
from fedwin.clients.disclosure import check_settings
from fedwin.clients.policy import Policy
from fedwin.configs.plan import Plan
from fedwin.configs.resume import compose_run
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.models import SmallNet, tuning
from fedwin.models.hugging_face import Classifier
from fedwin.models.tuning import merged_adapters
from fedwin.strategies import rounds
from fedwin.workflows.export import TOLERANCE, largest_difference, to_onnx
from fedwin.workflows.run import run_simulation


def run(config):
    return run_simulation(config, plots=False)


@pytest.fixture(scope="module")
def lora(published, keys, tmp_path_factory):
    """A finished run and its messages. The weights that it started from are gone."""
    folder = tmp_path_factory.mktemp("lora")
    source = shutil.copytree(published, folder / "tiny-vit")
    with pytest.MonkeyPatch.context() as patch:
        seen = tap(patch)
        done = run(keys(f"model.name={source}", "model.tune=lora", "train.lr=0.02", f"out={folder / 'run'}"))
    shutil.rmtree(source)
    return done, seen


def test_only_adapters_and_the_head_travel_or_are_stored_and_the_bundle_is_whole(lora, published):
    folder, seen = lora
    travelled = {name for each in seen for name in (*each.request.weights, *each.reply.weights)}
    assert {name for name in travelled if ".lora_B." not in name} == {"head.weight", "head.bias"}
    assert len(travelled) == 2 + 2 * 4
    stored = [path for path in folder.path.rglob("*.safetensors") if path.parent != folder.bundle]
    assert stored and not any(b"cls_token" in path.read_bytes() for path in stored)
    bundle = fedwin.load(folder.bundle)
    start = load_file(published / "model.safetensors")["vit.embeddings.cls_token"]
    assert bundle.model.backbone.embeddings.cls_token.equal(start)
    assert bundle.description.architecture["model"]["mean"] == [0.5] * 3
    assert sum(bundle.predict(np.zeros((40, 40, 3), np.uint8)).probabilities.values()) == pytest.approx(1)


def test_the_averaged_adapter_is_the_average_of_the_sites_updates(lora):
    folder, seen = lora
    weights, sites = weights_of(folder), folder.summary()["sites"]
    name = next(name for name in weights if ".lora_B." in name)
    first = weights[name.replace("lora_B", "lora_A")]
    sent = {e.client: e.reply.weights[name] for e in seen if e.kind == protocol.TRAIN}  # in the last round
    counts = {site: sites[site]["train_images"] for site in sent}
    mean = sum(counts[site] * sent[site] @ first for site in sent) / sum(counts.values())
    averaged = [e for e in seen if e.kind == protocol.VALIDATE][-1].request.weights[name]
    assert mean.abs().max() > 1e-3
    torch.testing.assert_close(averaged @ first, mean)


def test_merged_adapters_give_the_same_outputs(lora):
    model, images = fedwin.load(lora[0].bundle).model.eval(), torch.randn(2, 3, 32, 32)
    merged = merged_adapters(model)
    assert not any("lora_" in name for name in merged.state_dict())
    torch.testing.assert_close(merged(images), model(images))


@pytest.mark.slow
def test_onnx_has_the_adapters_merged(lora):
    bundle = fedwin.load(lora[0].bundle)
    content = to_onnx(bundle)
    assert b"lora_" not in content and largest_difference(content, bundle) < TOLERANCE
    assert any("lora_B" in name for name in bundle.model.state_dict())


def test_resume_takes_the_same_weights_from_anywhere_and_no_others(
    lora, published, keys, tmp_path, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    source, out = shutil.copytree(published, tmp_path / "tiny-vit"), tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rounds, "write_metrics", interrupt)
        run(keys(f"model.name={source}", "model.tune=lora", "train.lr=0.02", f"out={out}"))
    weights = load_file(published / "model.safetensors")
    save_file({name: tensor + 1 for name, tensor in weights.items()}, source / "model.safetensors")
    with pytest.raises(UserError, match="not the weights that this run is built on"):
        run(compose_run(RunConfig, {"resume": str(out)}))
    moved = run(compose_run(RunConfig, {"resume": str(out), "model.pretrained": str(published)}))
    assert identical(weights_of(moved), weights_of(lora[0]))


def test_a_site_loads_only_weights_that_its_policy_lists(published, keys, tmp_path, monkeypatch):
    file = published / "model.safetensors"
    plan = Plan.from_dict(Plan.of(keys(f"model.name={published}", "model.tune=lora")).to_dict(), "the server")
    assert plan.model.weights_sha256 == hashlib.sha256(file.read_bytes()).hexdigest()
    save_file({"other": torch.ones(1)}, tmp_path / "other.safetensors")
    others = [str(tmp_path / "other.safetensors"), str(tmp_path / "absent"), "hf-hub:nobody/tiny-vit"]
    for listed in ([], others):
        with pytest.raises(Refusal, match=plan.model.weights_sha256) as refusal:
            check_settings(plan, Policy(weights=listed), trains=True)
        assert refusal.value.rule == "weights"
    check_settings(plan, Policy(weights=[*others, str(published)], download_weights=True), trains=True)
    check_settings(replace(plan, model=replace(plan.model, tune="full")), Policy(), trains=True)
    with pytest.raises(Refusal, match="max_parameters"):
        check_settings(plan, Policy(weights=[str(file)], max_parameters=10_000), trains=True)

    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *names, **_: asked.append(names) or str(file)
    )
    check_settings(plan, Policy(weights=others, download_weights=True), trains=True)
    assert asked == [("nobody/tiny-vit", "model.safetensors")]


def test_a_head_computes_each_images_features_once(published, keys, tmp_path, monkeypatch):
    counts, compute = [], Classifier.features
    monkeypatch.setattr(
        Classifier, "features", lambda self, x: counts.append(len(x) * bool(x.any())) or compute(self, x)
    )
    settings = [f"model.name={published}", "model.tune=head", "data=unaugmented", "rounds=3"]
    once = run(keys(*settings, f"out={tmp_path / 'once'}"))
    sites = once.summary()["sites"].values()  # one more, blank image checks the model's shape
    assert sum(counts) - 1 == sum(site["images"] + site.get("train_images", 0) for site in sites)
    monkeypatch.setattr(tuning.RememberedFeatures, "__call__", lambda self, images: self.whole(images))
    plain = run(keys(*settings, f"out={tmp_path / 'plain'}"))
    assert weights_of(once)["head.weight"].any()
    torch.testing.assert_close(weights_of(once), weights_of(plain))


@pytest.fixture
def small(tmp_path):
    start = SmallNet(2, [8, 8, 12]).state_dict()
    save_file(start, tmp_path / "start.safetensors")
    return start, f"model.pretrained={tmp_path / 'start.safetensors'}"


def test_under_a_head_batch_norm_keeps_its_statistics(simulate, small, tmp_path):
    weights = weights_of(simulate(tmp_path / "run", "method=fedavg", small[1], "model.tune=head"))
    assert {name for name in weights if not weights[name].equal(small[0][name])} == {
        "head.weight",
        "head.bias",
    }


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_backbone_has_its_own_rate(simulate, small, tmp_path, monkeypatch, optimizer):
    seen, rates = (
        tap(monkeypatch),
        [f"train.optimizer={optimizer}", "train.lr=0.05", "train.backbone_lr=1e-6"],
    )
    simulate(tmp_path / "run", "method=fedavg", "rounds=1", small[1], *rates)
    trained = next(each for each in seen if each.kind == protocol.TRAIN)
    moved = {
        name: (t - trained.request.weights[name]).abs().max() for name, t in trained.reply.weights.items()
    }
    assert 0 < moved["stem.0.weight"] < 1e-5 and moved["head.weight"] > 1e-3


def test_fedwins_site_view_opens_with_the_bundle_of_an_adapted_network(simulate, small, tmp_path):
    folder = simulate(tmp_path / "run", "rounds=1", small[1], "model.tune=lora", "train.optimizer=adamw")
    bundle = fedwin.load(folder.bundle, site_state=folder.site("hospital_01"))
    assert bundle.in_site_view and bundle.model.stem[0].base_layer.weight.equal(small[0]["stem.0.weight"])


def test_a_decoder_learns_masks_on_a_frozen_encoder(keys, tmp_path):
    source = timm.create_model("test_resnet").state_dict()
    save_file(source, tmp_path / "encoder.safetensors")
    model = [
        "model=unet_resnet18",
        "model.name=test_resnet",
        f"model.pretrained={tmp_path}/encoder.safetensors",
    ]
    model += ["model.decoder=linknet", "model.tune=head"]
    folder = run(keys("task=segmentation", *model, "rounds=1", "num_clients=1", f"out={tmp_path / 'run'}"))
    assert weights_of(folder)["encoder.model.layer2.0.conv1.weight"].equal(source["layer2.0.conv1.weight"])
    assert b"encoder." not in (folder.path / "checkpoint.safetensors").read_bytes()
    assert fedwin.load(folder.bundle).predict(np.zeros((40, 50, 3), np.uint8)).mask.shape == (40, 50)
