"""Naming a backbone, and loading its weights."""

import json
import shutil

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import fedwin
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data.augmentation import MEAN, STD
from fedwin.errors import UserError
from fedwin.models import build_network
from fedwin.trees import to_yaml

TIMM_VIT = {"embed_dim": 32, "depth": 2, "num_heads": 2, "patch_size": 8}
FETCHED_KERNEL = {"attn_implementation": "flash_attention_2"}


def normalised(pixels):
    return (pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


def network(*keys):
    return fedwin.network("method=fedavg", *keys).eval()


def features(model, pixels):
    with model.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])), torch.no_grad():
        seen = []
        model(normalised(pixels))
    return seen[0]


def joined(tokens):
    return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)


def changed_copy(published, folder, **config):
    shutil.copytree(published, folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def test_the_real_dinov2_gives_the_features_of_transformers():
    from transformers import AutoModel

    assert compose(RunConfig, ["model=dinov2_small"]).data.image_size == 224
    model = network("model=dinov2_small", "model.tune=lora", "data.image_size=56")
    pixels = torch.rand(1, 3, 56, 56)
    with torch.no_grad():
        tokens = AutoModel.from_pretrained("facebook/dinov2-small")(normalised(pixels)).last_hidden_state
    torch.testing.assert_close(features(model, pixels), joined(tokens), atol=1e-4, rtol=1e-4)
    learning = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    assert learning == 12 * 4 * 384 * 8 + 2 * 769  # in a round's three messages, 2% of the model


def test_a_folder_gives_its_size_levels_and_features_and_its_path_stays_here(published):
    from transformers import ViTForImageClassification

    config = compose(RunConfig, [f"model.name={published}"])
    assert (config.data.image_size, config.model.mean, config.train.optimizer) == (32, [0.5] * 3, "adamw")
    assert config.model.name == "tiny-vit" and str(published.parent) not in Plan.of(config).to_json()
    theirs, pixels = ViTForImageClassification.from_pretrained(published).vit, torch.rand(2, 3, 48, 48)
    tokens = theirs(2 * pixels - 1, interpolate_pos_encoding=True).last_hidden_state
    model = network(f"model.name={published}", "data.image_size=48")
    torch.testing.assert_close(features(model, pixels), joined(tokens), atol=1e-4, rtol=1e-4)


def test_eager_attention_gives_the_same_features_without_the_fused_kernel(published, monkeypatch):
    pixels = torch.rand(2, 3, 32, 32)
    fused = features(network(f"model.name={published}"), pixels)
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    eager = network(f"model.name={published}", "model.args.attn_implementation=eager")
    torch.testing.assert_close(features(eager, pixels), fused, atol=1e-5, rtol=1e-5)


def test_a_preset_takes_a_local_copy_without_the_hub(published):
    for place in (published, published / "model.safetensors"):
        config = compose(RunConfig, ["model=vit_base", f"model.pretrained={place}"])
        assert config.model.architecture["hidden_size"] == 32 and config.train.backbone_lr == 3e-5


def test_a_timm_folder_is_resampled_to_the_image_size(tmp_path):
    source = timm.create_model("vit_tiny_patch16_224", img_size=32, num_classes=2, **TIMM_VIT)
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    inputs = {"input_size": [3, 32, 32], "mean": [0.4] * 3, "std": [0.2] * 3}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": TIMM_VIT, "pretrained_cfg": inputs}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, pixels = network(f"model.name={tmp_path}"), torch.rand(2, 3, 32, 32)
    expected = source.eval().forward_head(source.forward_features((pixels - 0.4) / 0.2), pre_logits=True)
    torch.testing.assert_close(features(model, pixels), expected, atol=1e-4, rtol=1e-4)
    assert not model.head.weight.equal(source.head.weight)
    assert network(f"model.name={tmp_path}", "data.image_size=48").pos_embed.shape == (1, 37, 32)
    with pytest.raises(UserError, match=r"blocks\.1\.attn\.proj\.bias.* left over"):
        network(f"model.name={tmp_path}", "model.args.depth=1")


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("mobilenetv3_small_050", {}),  # a convolution after the pooling
        ("deit_tiny_distilled_patch16_224", TIMM_VIT),  # two heads
        ("dla46x_c", {}),  # a convolution for a head
    ],
)
def test_all_but_the_head_is_loaded_whatever_the_head(tmp_path, name, args):
    source = timm.create_model(name, **args).state_dict()
    torch.save({"model": source, "epoch": 3}, tmp_path / "weights.pth")
    model = fedwin.network(
        method="fedavg", model={"name": name, "args": args, "pretrained": tmp_path / "weights.pth"}
    )
    fresh = [key for key, tensor in model.state_dict().items() if not tensor.equal(source[key])]
    assert fresh and all(len(model.state_dict()[key]) == 2 for key in fresh)


def test_weights_that_do_not_load_whole_are_named(published, tmp_path):
    folder = changed_copy(published, tmp_path / "cut")
    weights = load_file(folder / "model.safetensors")
    del weights["vit.layernorm.bias"]
    save_file(weights | {"vit.embeddings.cls_token": torch.zeros(1, 1, 8)}, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"embeddings\.cls_token, layernorm\.bias are missing or of another"):
        network(f"model.name={folder}")
    with pytest.raises(UserError, match=r"\.1\..* left over"):
        network(f"model.name={published}", "model.args.num_hidden_layers=1")


def test_code_beside_the_weights_never_runs(published, tmp_path):
    code = {"auto_map": {"AutoModel": "own.Net", "AutoConfig": "own.Config"}, "attn_implementation": "a/b"}
    for kind in ("vit", "own"):
        folder = changed_copy(published, tmp_path / kind, model_type=kind, **code)
        (folder / "own.py").write_text("raise SystemExit('it ran')")
    assert network(f"model.name={tmp_path / 'vit'}").backbone.config._attn_implementation == "sdpa"
    with pytest.raises(UserError, match="never runs code from a hub"):
        network(f"model.name={tmp_path / 'own'}")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": "hf-hub:timm/resnet18.a1_in1k"}, "not built in or installed"),
        ({"name": "resnet18", "args": {"checkpoint_path": "weights"}}, "not passed to timm"),
        ({"name": "resnet18", "args": {"pretrained_cfg": {"file": "x"}}}, "not passed to timm"),
        ({"name": "resnet18", "args": {"colour": 3}}, "Cannot build resnet18.*colour"),
        ({"name": "vit_tiny_patch16_224", "args": {"depth": 10**6}}, "must be at most 200"),
        ({"name": "x", "architecture": {"model_type": "vit", "num_hidden_layers": 10**6}}, "layers at most"),
        ({"name": "x", "architecture": {"model_type": "vit", "hidden_act": "owner/name"}}, "switch or word"),
        ({"name": "x", "architecture": {"model_type": "vit"} | FETCHED_KERNEL}, "must be sdpa or eager"),
        ({"name": "x", "architecture": {"model_type": "vit"}, "args": FETCHED_KERNEL}, "must be sdpa or"),
        ({"name": "x", "architecture": {"model_type": "timm_wrapper"}}, "not a plain image backbone"),
        ({"name": "x", "architecture": {"model_type": "detr"}}, "not a plain image backbone"),
        ({"name": "x", "architecture": {"model_type": "bert"}}, "not a plain image backbone"),
    ],
)
def test_settings_from_afar_fetch_and_open_nothing(model, message):
    with pytest.raises(UserError, match=message):
        build_network(Plan.from_dict({"model": model}, "the server").model, 2, 32)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model.name=/no/such/folder", "no such folder"),
        ("model.name=weights.pth", "give the file as model.pretrained"),
        ("model.name=resnet18.nothing model.pretrained=true", "timm has no weights called"),
        ("model=resnet18 model.pretrained=absent/weights", "no file absent/weights"),
        ("model=resnet18 model.tune=lora model.lora_layers=[qkv]", "Choose from .*conv1"),
        ("model=small model.decoder=fpn", "needs an encoder of timm's"),
    ],
)
def test_a_mistaken_name_is_explained(keys, message):
    with pytest.raises(UserError, match=message):
        network(*keys.split())


def test_the_recipe_for_pretrained_weights_yields_to_the_users_and_to_a_stored_one(tmp_path):
    keys = ["model=resnet18", "model.pretrained=true"]
    assert compose(RunConfig, keys).train.backbone_lr == 3e-3
    assert compose(RunConfig, [*keys, "train.backbone_lr=0.02"]).train.backbone_lr == 0.02
    for other in (keys[:1], [*keys, "train.lr=0.01"], ["experiment=dcn_table1", "data.path=images"]):
        assert compose(RunConfig, other).train.backbone_lr is None
    stored = compose(RunConfig, ["model.name=inception_v3", "model.pretrained=true"])
    assert (stored.data.image_size, stored.model.std) == (299, [0.5] * 3)
    stored.model.mean = stored.model.std = stored.train.backbone_lr = None  # as the first release ran it
    (tmp_path / "config.yaml").write_text(to_yaml(stored))
    assert compose(RunConfig, [f"config={tmp_path / 'config.yaml'}"]) == stored


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        ("model=resnet50 model.pretrained=true", 3e-3),
        ("model.name=resnet18.a1_in1k model.pretrained=true", 3e-3),
        ("model.name=./a1_in1k", 3e-3),
        ("model.name=./tv_in1k", 1e-4),
        ("model=resnet18 model.pretrained=resnet18.tv_in1k", 1e-4),
        ("model=resnet18 model.pretrained=./own.safetensors", 1e-4),
        ("model.name=vit_small_patch16_224 model.pretrained=true", 1e-4),
    ],
)
def test_only_timms_large_weights_get_the_higher_rate(keys, rate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.safetensors").touch()
    for tag in ("a1_in1k", "tv_in1k"):
        (tmp_path / tag).mkdir()
        card = {"architecture": "resnet18", "pretrained_cfg": {"tag": tag}}
        (tmp_path / tag / "config.json").write_text(json.dumps(card))
    assert compose(RunConfig, keys.split()).train.backbone_lr == rate
