"""torchvision's augmentations as configuration, and a user's own."""

import json
from importlib.metadata import EntryPoint

import pytest
import torch
from support import identical, weights_of
from torch.nn.functional import cross_entropy

import fedwin
from fedwin.clients.step import blended
from fedwin.configs.command_schema import ServeConfig
from fedwin.configs.compose import compose
from fedwin.configs.data_schema import AugmentConfig
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data.augmentation import Transforms, check_transforms, draw_blend
from fedwin.errors import UserError
from fedwin.tasks import Criterion
from fedwin.workflows.run import check_model

V2 = "data.augment.transform._target_=torchvision.transforms.v2."
SHORT = ["method=fedavg", "rounds=1", "num_clients=2", "data.image_size=16", "model.args.widths=[8,8]"]
PIXELS = torch.randint(256, (8, 12, 10, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def augment_of(*keys):
    return compose(RunConfig, keys).data.augment


@pytest.mark.parametrize("key", ["auto_augment", "aug_mix", "random_erasing"])
def test_each_image_has_its_own_seeded_draw(key):
    same, results = PIXELS[:1].expand(8, -1, -1, -1), []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(Transforms(AugmentConfig(**{key: 1.0}))(same)[0])
    assert results[0].equal(results[1])
    assert len(results[0].unique(dim=0)) > 3


def test_mixup_takes_one_share_and_cutmix_a_rectangle():
    torch.manual_seed(1)
    assert len(draw_blend(AugmentConfig(mixup=1.0), 6, 4).unique()) == 1
    box = draw_blend(AugmentConfig(cutmix=1.0), 20, 10)
    assert box.shape == (20, 10) and box.unique().tolist() == [0, 1]
    assert box.equal(box.amax(1, keepdim=True) * box.amax(0))


def test_a_blend_weighs_both_targets_by_their_pixels():
    images = torch.tensor([0.0, 8]).view(2, 1, 1, 1).expand(2, 1, 2, 2)
    criterion = Criterion(cross_entropy, None, torch.tensor([0, 1]), -images)
    mixed, criterion = blended(images, criterion, torch.tensor([[1.0, 0], [0, 0]]))
    assert mixed.flatten().tolist() == [8, 0, 0, 0, 0, 8, 8, 8]
    assert criterion.second.equal(-mixed)
    chances = torch.tensor([[0.8, 0.2], [0.4, 0.6]]).log()
    expected = -(0.75 * chances.trace() + 0.25 * chances.flip(0).trace()) / 2
    assert criterion(chances).item() == pytest.approx(expected.item())


def test_your_own_transform_moves_the_mask_too():
    own = Transforms(augment_of(f"{V2}RandomVerticalFlip", "data.augment.transform.args.p=1"))
    images, masks = own(PIXELS, PIXELS[..., 0])
    assert images.equal(PIXELS.flip(1)) and masks.equal(images[..., 0])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (f"{V2}RandomCrop data.augment.transform.args.size=4", r"returns torch.uint8 \[3, 4, 4\]"),
        (f"{V2}RandomCrop", "missing a required argument: 'size'"),
        (f"{V2}RandomGrayscale data.augment.transform.args.p=2", "refuses them"),
        (f"{V2}Nothing", "cannot be imported"),
        (f"{V2}MixUp", "fails on an image"),
        ("data.augment.transform.name=absent", r"not built in or installed.*augment\.transform\._target_"),
        ("task=segmentation data.augment.cutmix=1", "cutmix would move an image and not its mask"),
    ],
)
def test_an_unfit_transform_is_named(keys, cause):
    with pytest.raises(UserError, match=cause):
        check_transforms(augment_of(*keys.split()), (8, 8), False)


def test_a_run_repeats_and_its_bundle_needs_no_transform(simulate, tmp_path):
    keys = [f"{V2}RandomInvert", "data.augment.random_erasing=0.5"]
    blends = ["data.augment.mixup=0.4", "data.augment.cutmix=1"]
    folders = [
        simulate(tmp_path / str(number), *SHORT, *more)
        for number, more in enumerate((keys + blends, keys + blends, keys, blends))
    ]
    first, *others = map(weights_of, folders)
    assert [identical(first, other) for other in others] == [True, False, False]
    assert "_target_" not in (folders[0].bundle / "bundle.json").read_text()
    assert fedwin.load(folders[0].bundle).predict(PIXELS[0].numpy()).prediction


def test_a_node_runs_only_a_transform_that_it_has_installed_and_allowed(simulate, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"transform\._target_ cannot reach a node"):
        compose(ServeConfig, [f"{V2}RandomInvert", "dry_run=true"])
    sent = json.loads(Plan.of(compose(RunConfig, [f"{V2}RandomInvert"])).to_json())
    plan = Plan.from_dict(sent, "the server")
    with pytest.raises(UserError, match="plug_ins"):
        simulate(tmp_path, *SHORT, f"{V2}RandomInvert", "policies.hospital_01.plug_ins=[]")
    with pytest.raises(UserError, match="not built in or installed"):
        Transforms(plan.data.augment)

    installed = augment_of("data.augment.transform.name=flip", "data.augment.transform.args.p=1")
    entry = EntryPoint("flip", "torchvision.transforms.v2:RandomVerticalFlip", "fedwin.transforms")
    monkeypatch.setattr("fedwin.plugins.entry_points", lambda group, name: [entry])
    assert Transforms(installed)(PIXELS)[0].equal(PIXELS.flip(1))


@pytest.mark.parametrize(
    "key",
    [
        *(f"data.augment.{name}=1" for name in ("mixup", "cutmix")),
        *(
            f"method={name}"
            for name in ("bin", "sn", "rbn", "snr", "cnsn", "rsc", "fact", "fedsr", "harmofl")
        ),
    ],
)
def test_differential_privacy_refuses_what_mixes_images(key):
    config = compose(
        RunConfig, ["privacy.epsilon=8", *["method=win"] * key.startswith("data"), *SHORT[3:], key]
    )
    with pytest.raises(UserError, match=f"cannot be kept: {key.removesuffix('=1')}"):
        check_model(config, ["a", "b"])


def test_differential_privacy_takes_what_keeps_images_apart():
    keys = ["privacy.epsilon=8", "method=lcn", "method.args.side=3", "data.augment.random_erasing=0.5"]
    assert check_model(compose(RunConfig, [*keys, *SHORT[3:]]), ["a", "b"]) is None
