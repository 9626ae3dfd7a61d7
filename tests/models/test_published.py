"""Weights as others publish them: the input that they expect, their folders, and training checkpoints."""

import argparse
import collections
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from omegaconf import OmegaConf
from safetensors.torch import load, load_file, save_file

import fedwin
from fedwin.configs.compose import compose
from fedwin.configs.hub import Published
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data.augmentation import MEAN, STD
from fedwin.errors import UserError
from fedwin.models import build_network, load_pretrained
from fedwin.models.parts import head_paths
from fedwin.probes.backbone import Backbone, fetch_weights
from fedwin.trees import to_yaml

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = SIZES | {"image_size": 32, "patch_size": 8}
TEXT = SIZES | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
PIXELS = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
GREY = PIXELS[:, :1].expand(-1, 3, -1, -1)
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def close(found, expected):
    torch.testing.assert_close(found, torch.as_tensor(expected).float(), atol=2e-4, rtol=2e-4)


def write(file, content):
    file.write_text(json.dumps(content))


def normalised(pixels):
    return (pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


def both(name, file=None, size=32):
    """The network that `model.name` gives, and the one that `probe.model` does."""
    keys = [f"model.name={name}", "probe.enabled=true", f"probe.model={name}", f"probe.image_size={size}"]
    keys += [f"model.pretrained={file}", f"probe.pretrained={file}"] if file else []
    config = compose(RunConfig, ["method=fedavg", *keys])
    network = build_network(config.model, 2, size).eval()
    load_pretrained(network, config.model)
    return network, Backbone(config.probe, load(fetch_weights(config.probe))).network


def features(network, pixels=PIXELS):
    seen = []
    head = network.get_submodule(head_paths(network)[0])
    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])), torch.no_grad():
        network(normalised(pixels))
    return seen[0]


def stirred(network):
    """With no tensor at its starting value, so that any that is passed over shows."""
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return network.eval()


def joined(output):
    return torch.cat([output.last_hidden_state[:, 0], output.last_hidden_state[:, 1:].mean(1)], 1)


@pytest.fixture
def folder(published, tmp_path):
    """A tiny ViT's folder, without its processor."""
    return shutil.copytree(published, tmp_path / "vit", ignore=shutil.ignore_patterns("preprocessor*"))


def processor(kind, **keys):
    return {"image_processor_type": f"{kind}ImageProcessor", **keys}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (processor("ViT", do_rescale=False, image_mean=[127.5] * 3, image_std=[127.5] * 3), [1, 0, -1]),
        (processor("ViT", rescale_factor=1 / 127.5, image_mean=[1] * 3, image_std=1), [1, 0, -1]),
        (processor("ViT", do_rescale=False, do_normalize=False), [255, 127.5, 0]),
        (processor("EfficientNet", include_top=True, **HALVES), [2, 0, -2]),
        (
            processor("EfficientNet", include_top=False, do_normalize=False, rescale_offset=True),
            [0, -0.5, -1],
        ),
        (processor("MobileViT", size={"shortest_edge": 32}), [0, 0.5, 1]),
        (processor("MobileViT", do_flip_channel_order=False), [1, 0.5, 0]),
        (processor("ViT", size=32), [1, 0, -1]),
        ({"image_processor_type": "ViTImageProcessorFast"}, [1, 0, -1]),
        ({"feature_extractor_type": "CLIPFeatureExtractor"}, [1.9303, 0.1614, -1.4802]),
        ({"size": 32}, [1, 0, -1]),
        ({"image_processor": processor("Siglip")}, [1, 0, -1]),
    ],
)
def test_a_network_gets_what_its_processor_would_give(folder, settings, expected, caplog):
    name = "processor_config.json" if "image_processor" in settings else "preprocessor_config.json"
    write(folder / name, settings)
    orange, seen = torch.tensor([1, 0.5, 0]).view(1, 3, 1, 1).expand(1, 3, 32, 32), []
    for network in both(folder):
        network.backbone.embeddings.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        features(network, orange)
        close(seen.pop()[0, :, 0, 0], expected)
    assert not caplog.records


def test_stated_levels_keep_every_digit_and_add_no_key(folder):
    mean = [0.48145466, 0.4578275, 0.40821073]
    write(folder / "preprocessor_config.json", processor("Bit", image_mean=mean, image_std=list(STD)))
    model = compose(RunConfig, [f"model.name={folder}"]).model
    assert (model.mean, model.std) == (mean, None)
    assert model.architecture.keys() <= json.loads((folder / "config.json").read_text()).keys()


def test_other_weights_for_the_default_probes_bring_their_levels(published):
    assert compose(RunConfig, ["method=probe", f"probe.pretrained={published}"]).probe.std == [0.5] * 3


@pytest.mark.parametrize(
    ("settings", "mean", "said"),
    [
        (None, None, "has no preprocessor_config.json"),
        (processor("Own", auto_map={"AutoImageProcessor": "own.Own"}, **HALVES), [0.5] * 3, "lacks"),
    ],
)
def test_levels_that_are_a_guess_are_said_to_be(folder, settings, mean, said, caplog):
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    if settings:
        write(folder / "preprocessor_config.json", settings)
    compose(RunConfig, [f"model.name={folder}", "model.mean=[0,0,0]", "model.std=[1,1,1]"])
    assert not caplog.records
    assert compose(RunConfig, ["method=probe", f"probe.model={folder}"]).probe.mean == mean
    assert said in caplog.text and "probe.mean" in caplog.text


def test_a_processor_that_no_levels_describe_is_refused(folder):
    write(folder / "preprocessor_config.json", processor("ViT", rescale_factor=-1))
    with pytest.raises(UserError, match=r"does more than scale and shift.*give model\.mean"):
        compose(RunConfig, [f"model.name={folder}"])
    assert compose(RunConfig, [f"model.name={folder}", "model.mean=[0,0,0]", "model.std=[1,1,1]"])


@pytest.mark.parametrize("kind", ["CLIP", "Beit", "Data2VecVision"])
def test_a_final_norm_in_the_pooling_is_applied_but_not_in_stored_runs(kind, tmp_path):
    if kind == "CLIP":
        whole = transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=VISION))
    else:
        config = getattr(transformers, f"{kind}Config")(**VISION)
        whole = getattr(transformers, f"{kind}ForImageClassification")(config)
    stirred(whole).save_pretrained(tmp_path)
    write(tmp_path / "preprocessor_config.json", HALVES)
    theirs = (whole.vision_model if kind == "CLIP" else whole.base_model)(2 * PIXELS - 1)
    for network in both(tmp_path):
        close(features(network), theirs.pooler_output)
    stored = compose(RunConfig, ["method=fedavg", f"model.name={tmp_path}"])
    del stored.model.architecture["read_pooled"]  # as the releases stored it
    (tmp_path / "config.yaml").write_text(to_yaml(stored))
    assert (
        Plan.of(compose(RunConfig, [f"config={tmp_path}/config.yaml"])).digest() == Plan.of(stored).digest()
    )
    close(features(fedwin.network(f"config={tmp_path}/config.yaml").eval()), joined(theirs))


def test_a_beit_that_was_never_fine_tuned_gets_a_plain_norm(tmp_path):
    whole = stirred(transformers.BeitForMaskedImageModeling(transformers.BeitConfig(**VISION, vocab_size=8)))
    whole.save_pretrained(tmp_path)
    write(tmp_path / "preprocessor_config.json", HALVES)
    mean = whole.beit(2 * PIXELS - 1).last_hidden_state[:, 1:].mean(1)
    close(features(both(tmp_path)[0]), torch.nn.functional.layer_norm(mean, [16], eps=1e-12))


def exported(folder, name, channels=3, **keys):
    from timm.models._hub import save_for_hf

    network = stirred(timm.create_model(name, in_chans=channels, **keys))
    network.pretrained_cfg = network.pretrained_cfg | {"mean": (0.5,) * channels, "std": (0.25,) * channels}
    save_for_hf(network, folder, safe_serialization=True)
    return network


def pooled(network, pixels):
    return network.forward_head(network.forward_features(4 * pixels - 2), pre_logits=True)


@pytest.mark.parametrize(
    ("name", "channels", "keys"),
    [
        ("test_resnet", 3, {"num_classes": 5}),
        ("test_resnet", 1, {}),
        ("test_nfnet", 1, {}),
        ("test_vit", 3, {"img_size": 32, "num_classes": 0}),
        ("test_vit", 1, {"img_size": 32}),
    ],
)
def test_a_folder_that_timm_exports(tmp_path, name, channels, keys):
    theirs = exported(tmp_path, name, channels, **keys)
    for network in both(tmp_path):
        close(features(network, GREY), pooled(theirs, GREY[:, :channels]))


def test_an_export_leaves_the_image_size_and_the_pooling_to_the_run(tmp_path):
    exported(tmp_path, "test_vit", img_size=32, num_classes=0, global_pool="")
    assert compose(RunConfig, [f"model.name={tmp_path}"]).data.image_size == 32
    assert both(tmp_path, size=48)[0](torch.zeros(1, 3, 48, 48)).shape == (1, 2)


def test_an_export_for_oblong_images_gives_their_shape(tmp_path):
    theirs, pixels = exported(tmp_path, "test_vit", img_size=(16, 32)), PIXELS[:, :, :16]
    network = fedwin.network("method=fedavg", f"model.name={tmp_path}").eval()
    close(features(network, pixels), pooled(theirs, pixels))


def test_a_timm_network_that_transformers_saved(tmp_path):
    theirs = exported(tmp_path, "test_resnet")
    write(tmp_path / "config.json", json.loads((tmp_path / "config.json").read_text()) | {"model_args": None})
    transformers.AutoModelForImageClassification.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    for network in both(tmp_path / "again"):
        close(features(network), pooled(theirs, PIXELS))


def test_weights_for_other_channels_are_refused(tmp_path):
    exported(tmp_path, "test_resnet", 4)
    with pytest.raises(UserError, match="takes 4 channels"):
        both(tmp_path)


def test_a_grey_network_of_transformers(tmp_path):
    theirs = stirred(transformers.ViTModel(transformers.ViTConfig(**VISION, num_channels=1)))
    theirs.save_pretrained(tmp_path)
    write(tmp_path / "preprocessor_config.json", {"image_mean": [0.5], "image_std": [0.25]})
    for network in both(tmp_path):
        close(features(network, GREY), joined(theirs(4 * GREY[:, :1] - 2)))


def adapted(base, folder, **keys):
    """Save an adapter of `base`, and return the network that PEFT merges from the two."""
    from peft import LoraConfig, get_peft_model

    network = get_peft_model(base, LoraConfig(**{"r": 2, "target_modules": "all-linear"} | keys))
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    network.save_pretrained(folder)
    return network.merge_and_unload().eval()


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("ViTModel", {}),
        ("ViTModel", {"use_dora": True, "target_modules": ["q_proj", "projection"]}),
        ("ViTModel", {"use_rslora": True, "rank_pattern": {"fc1": 4}, "alpha_pattern": {"v_proj": 3}}),
        ("ViTForImageClassification", {"modules_to_save": ["classifier", "vit.layernorm"], "bias": "all"}),
    ],
)
def test_an_adapter_is_merged_into_its_base(published, tmp_path, kind, keys):
    base = getattr(transformers, kind).from_pretrained(published, num_labels=5, ignore_mismatched_sizes=True)
    theirs = adapted(base, tmp_path, **keys).base_model
    for network in both(tmp_path):
        close(features(network), joined(theirs(2 * PIXELS - 1)))


def test_an_adapter_with_the_names_of_transformers_4(published, tmp_path):
    theirs = adapted(transformers.ViTModel.from_pretrained(published), tmp_path, target_modules=["q_proj"])
    file = tmp_path / "adapter_model.safetensors"
    tensors = {
        name.replace("layers.", "encoder.layer.").replace("q_proj", "attention.query"): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(tensors, file)
    close(features(both(tmp_path)[0]), joined(theirs(2 * PIXELS - 1)))


def test_an_adapter_beside_its_base_is_merged_and_is_in_the_digest(tmp_path):
    base = exported(tmp_path, "test_vit", img_size=32)
    digests = {Published(str(tmp_path)).sha256()}
    theirs = adapted(base, tmp_path, target_modules=["qkv", "head"])
    close(features(both(tmp_path)[0]), pooled(theirs, PIXELS))
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    for change in ({}, {"base_model_name_or_path": "moved"}, {"lora_alpha": 1}):
        write(tmp_path / "adapter_config.json", config | change)
        digests.add(Published(str(tmp_path)).sha256())
    assert len(digests) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "/gone"}, "its base '/gone' is not here"),
        ({"peft_type": "XLORA"}, "peft_type='XLORA', and not plain LoRA"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"use_dora": True}, "no layer that fits"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(published, tmp_path, change, message):
    adapted(transformers.ViTModel.from_pretrained(published), tmp_path)
    file = tmp_path / "adapter_config.json"
    write(file, json.loads(file.read_text()) | change)
    with pytest.raises(UserError, match=message):
        both(tmp_path)


def test_a_mirror_may_answer_for_an_optional_file_with_a_plain_404(published, monkeypatch):
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    cache, missing = {}, HfHubHTTPError.__new__(HfHubHTTPError)
    missing.response = argparse.Namespace(status_code=404)

    def download(repository, name, revision):
        if not (published / name).exists():
            raise LocalEntryNotFoundError("not in the cache") from missing
        return cache.setdefault(name, str(published / name))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda _, name, revision: cache.get(name))
    for fetched, local in zip(both("owner/base"), both(published), strict=True):
        close(features(fetched), features(local))


def test_an_adapter_on_the_hub_is_fetched_with_its_base_once(published, tmp_path, monkeypatch):
    from huggingface_hub.errors import RemoteEntryNotFoundError

    theirs = adapted(transformers.ViTModel.from_pretrained(published), tmp_path)
    file = tmp_path / "adapter_config.json"
    write(file, json.loads(file.read_text()) | {"base_model_name_or_path": "owner/base"})
    folders, cache = {"owner/adapter": tmp_path, "owner/base": published}, {}

    def download(repository, name, revision):
        assert (repository, name) not in cache
        path = folders[repository] / name
        cache[repository, name] = str(path) if path.exists() else False
        if not path.exists():
            raise RemoteEntryNotFoundError.__new__(RemoteEntryNotFoundError)
        return str(path)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *key, revision: cache.get(key))
    for network in both("owner/adapter"):
        close(features(network), joined(theirs(2 * PIXELS - 1)))


def under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def other(tensors):
    return {name: tensor + 1 for name, tensor in tensors.items()}


def arrays(tensors):
    return {name: np.array(tensor.numpy(), order="F") for name, tensor in tensors.items()}


RECORDS = {
    "auc": np.float64(0.9),
    "classes": np.array(["a", None]),
    "args": argparse.Namespace(data=Path("images")),
    "hyper_parameters": OmegaConf.create({"lr": 0.1, "widths": [1, 2]}),
    "history": collections.defaultdict(list, loss=[0.5]),
    "recent": collections.deque([0.5]),
    "generator": np.random.RandomState(0).get_state(),
    "version": torch.__version__,
}
CHECKPOINTS = {
    "lightning.ckpt": lambda own: {"state_dict": under("model.", own) | {"loss.weight": torch.ones(2)}},
    "compiled.pt": lambda own: under("_orig_mod.", own),
    "compiled-blocks.pt": lambda own: {name.replace(".", "._orig_mod.", 1): own[name] for name in own},
    "ddp.safetensors": lambda own: under("module.", own),
    "opacus.pt": lambda own: under("_module.", own),
    "teacher.pth": lambda own: {"teacher": under("backbone.", own)},
    "dino.pth": lambda own: {"student": under("module.backbone.", other(own)), "teacher": own},
    "moco.pth.tar": lambda own: {"state_dict": under("encoder_k.", other(own)) | under("encoder_q.", own)},
    "tutorial.pt": lambda own: {"model_state_dict": own, "optimizer": {"state": own}, "loss": torch.ones(1)},
    "nested.pt": lambda own: {"model": {"ema": other(own), "net": own}},
    "apart.pt": lambda own: {"model": {"weight": torch.ones(1)}, "backbone": own},
    "twice.pt": lambda own: {"last": own, "best": own},
    "listed.pt": lambda own: [own, 3],
    "records.pt": lambda own: {"state_dict": own, **RECORDS},
    "arrays.pt": lambda own: {"model": arrays(own)},
}


@pytest.fixture(scope="module")
def resnet():
    return stirred(timm.create_model("test_resnet"))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_network_is_found_in_a_checkpoint(resnet, tmp_path, name):
    save = save_file if name.endswith(".safetensors") else torch.save
    save(CHECKPOINTS[name](resnet.state_dict()), tmp_path / name)
    for network in both("test_resnet", tmp_path / name):
        close(features(network), pooled(resnet, PIXELS / 2 + 0.25))  # the name's levels are 0.5


def test_a_network_of_transformers_is_found_in_a_checkpoint(published, tmp_path):
    theirs = transformers.ViTForImageClassification.from_pretrained(published)
    torch.save({"state_dict": under("net.", theirs.state_dict())}, tmp_path / "last.ckpt")
    for network in both(published, tmp_path / "last.ckpt"):
        close(features(network), joined(theirs.vit(2 * PIXELS - 1)))


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("it ran"),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            lambda own: {"left": own, "right": other(own)},
            "several networks that fit, under 'left.' and 'right.'",
        ),
        (lambda own: under("net.", own) | {"net.bn1.bias": torch.ones(1)}, ": bn1.bias is missing or of"),
        (lambda own: own | {"conv1.0.lora_A": torch.ones(1)}, "holds an adapter"),
        (lambda own: {"model": torch.nn.Linear(1, 1)}, r"Python objects, such as '.*Linear'.*state_dict\(\)"),
        (lambda own: {"state_dict": own, "trap": Trap()}, "would run code"),
        (lambda own: {"epoch": 3}, "holds no named tensors"),
        (lambda own: {"a": torch.zeros(1).expand(2**44)}, "over half of this machine's memory"),
    ],
)
def test_a_checkpoint_that_cannot_be_used_is_explained(resnet, tmp_path, monkeypatch, content, message):
    monkeypatch.chdir(tmp_path)
    torch.save(content(resnet.state_dict()), "weights.pt")
    with pytest.raises(UserError, match=message):
        both("test_resnet", "weights.pt")
    assert not Path("it ran").exists()


def test_an_oversized_file_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("it was read"))
    with zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("packed/data/0", bytes(20_000_000))
    with pytest.raises(UserError, match="would unpack to 20 MB"):
        both("test_resnet", tmp_path / "packed.pt")
    (tmp_path / "long.safetensors").touch()
    os.truncate(tmp_path / "long.safetensors", 2**42)  # it takes no room
    with pytest.raises(UserError, match="holds 4,398 GB"):
        both("test_resnet", tmp_path / "long.safetensors")
