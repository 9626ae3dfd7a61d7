import hashlib
import json
import sys

import pytest
import safetensors.torch
import torch

from fedwin import predict
from fedwin.errors import UserError
from fedwin.store.bundle.files import BANK, read_tensors, save_bundle
from fedwin.store.bundle.metadata import SiteRecord, Training
from fedwin.store.bundle.predictor import Bundle

NEEDED = [
    "format",
    "classes",
    "positive_class",
    "architecture",
    "preprocessing",
    "decision",
    "weights_sha256",
]

OWN_NET = """
from fedwin.models import SmallNet

given = []

def Net(outputs, widths, **more):
    given.append(more)
    return SmallNet(outputs, widths)
"""


def setter(key, value):
    def change(values):
        *parents, last = key.split(".")
        for parent in parents:
            values = values[parent]
        values[last] = value

    return change


def keys_of(values, above=()):
    for key, value in values.items():
        yield (*above, key)
        if isinstance(value, dict):
            yield from keys_of(value, (*above, key))


def test_every_needed_key_is_missed_and_every_wrong_type_is_noticed(run, copy_of):
    folder = copy_of(run.bundle)
    text = (folder / "bundle.json").read_text()
    paths = [path for path in keys_of(json.loads(text)) if path[0] in NEEDED]
    assert len(paths) > 60
    for *parents, last in paths:
        for damage in (lambda holder, key: holder.pop(key), lambda holder, key: holder.update({key: [[]]})):
            holder = values = json.loads(text)
            for parent in parents:
                holder = holder[parent]
            damage(holder, last)
            (folder / "bundle.json").write_text(json.dumps(values))
            with pytest.raises(UserError, match=r"bundle\.json"):
                Bundle(folder)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("format", 3, "Upgrade fedwin"),
        ("classes", ["healthy", "disease"], "not those it was written with"),
        ("classes", ["a", "a"], "listed twice"),
        ("preprocessing.greyscale", True, "not those it was written with"),
        ("decision.threshold", 1.5, "from 0 to 1"),
        ("decision.temperature", 0, "temperature must be"),
        ("decision.unfamiliar_above", float("nan"), "unfamiliar_above"),
        ("decision.offsets", {"other": 1.0}, "'other' is not a class"),
        ("training.sites.new.score", "high", r"training\.sites\.new\.score"),
    ],
)
def test_an_impossible_value_is_named(run, copy_of, key, value, message):
    with pytest.raises(UserError, match=message):
        Bundle(copy_of(run.bundle, setter(key, value)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bundle.json", b"{", "not JSON"),
        ("bundle.json", b"\xff\xfe", "not JSON"),
        ("bundle.json", b"[" * 100_000, "not JSON"),
        ("bundle.json", b"[]", "no format number"),
        ("bundle.json", None, "not a bundle"),
        ("weights.safetensors", b"cut short", "its hash"),
        ("weights.safetensors", None, "Copy the bundle again"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_damaged_or_missing_file_is_named(run, copy_of, name, content, message):
    folder = copy_of(run.bundle)
    (folder / name).unlink()
    if content:
        (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        Bundle(folder)


def test_a_run_folder_is_pointed_to_its_bundle(run):
    with pytest.raises(UserError, match=f"Use bundle={run.bundle}"):
        Bundle(run.path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (BANK, lambda bank: bank[:, :, 1:], "the bank is"),
        (BANK, lambda bank: bank[:0], "the bank is"),
        (BANK, lambda bank: bank.sum(), "the bank is"),
        (BANK, lambda bank: bank.double(), "the bank is"),
        (BANK, lambda bank: -bank, "negative variance"),
        (BANK, lambda bank: bank / 0, "NaN"),
        ("head.bias", lambda bias: bias[:1], "shape"),
        ("head.bias", lambda bias: bias / 0, "NaN"),
        (None, None, "not a safetensors file"),
    ],
)
def test_bad_tensors_are_refused_though_their_hash_is_right(run, copy_of, name, change, message):
    stored = safetensors.torch.load_file(run.bundle / "weights.safetensors")
    content = (
        safetensors.torch.save(stored | {name: change(stored[name]).contiguous()}) if name else b"\x80\x04N."
    )
    folder = copy_of(run.bundle, setter("weights_sha256", hashlib.sha256(content).hexdigest()), seal=True)
    (folder / "weights.safetensors").write_bytes(content)
    with pytest.raises(UserError, match=message):
        Bundle(folder)


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """The importable module `own_net`, whose `Net` notes the arguments that it is given."""
    (tmp_path / "own_net.py").write_text(OWN_NET)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("own_net", None)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model._target_", "own_net.Net", "_target_"),
        ("model.name", "own_net.Net", r"model\._target_="),
        ("method.name", "own_net.Net", r"method\._target_="),
        ("model.name", "local-dir:.", "not built in"),
        ("model.args.x", {"_target_": "own_net.Net"}, "_target_"),
        ("model.args.checkpoint_path", "weights.pth", r"model\.args"),
        ("model.args.widths", [100_000], "too wide"),
        ("model.pretrained", "weights.pth", "only be set on this machine"),
        ("data.reader", "own_net.Net", "only be set on this machine"),
    ],
)
def test_a_bundle_cannot_name_code_or_files(run, copy_of, plug_in, key, value, message):
    with pytest.raises(UserError, match=message):
        Bundle(copy_of(run.bundle, setter(f"architecture.{key}", value), seal=True))
    assert "own_net" not in sys.modules


def test_a_plug_in_runs_if_named_and_gets_text_only_from_the_user(
    run, copy_of, plug_in, unseen, tmp_path, capsys
):
    model = {"name": "own_net.Net", "args": {"widths": [8, 8, 8], "files": ["theirs.txt"], "rate": 0.5}}
    folder = copy_of(run.bundle, setter("architecture.model", model), seal=True)
    arguments = [
        f"bundle={folder}",
        f"images={unseen}",
        f"out={tmp_path / 'p.csv'}",
        "model._target_=own_net.Net",
    ]
    assert predict.main(arguments) == 1
    assert "model.args.files=VALUE" in capsys.readouterr().err
    assert "own_net" not in sys.modules
    assert predict.main([*arguments, "model.args.files=[ours.txt]"]) == 0
    assert sys.modules["own_net"].given == [{"files": ["ours.txt"], "rate": 0.5}]
    assert predict.main([*arguments, "model.name=resnet18"]) == 1
    assert "the bundle fixes" in capsys.readouterr().err


def test_the_card_gives_the_runs_facts(run):
    card, summary = (run.bundle / "MODEL_CARD.md").read_text(), run.summary()
    east, new = summary["sites"]["east"], summary["sites"]["new"]
    bundle_score = east["unseen_view"]["score"]
    for text in (
        "research software, not a medical device",
        "| Method | `fedwin` |",
        f"| `east` | train | {east['train_images']} | {east['images']} | {bundle_score:.3f} |",
        f"| `new` | unseen | 0 | 48 | {new['score']:.3f} |",
        "32 x 32",
        f"`disease` is predicted from the threshold {summary['threshold']:.3g}",
        Bundle(run.bundle).model_hash,
    ):
        assert text in card


def test_a_sites_name_stays_text_in_the_card(run, tmp_path):
    bundle = Bundle(run.bundle)
    site = SiteRecord(role="train", images=1, score=None)
    training = Training(round=1, synthetic=True, sites={"<script>|`x`\n# y": site})
    weights, bank = read_tensors(run.bundle, bundle.description)
    save_bundle(tmp_path, bundle.plan, weights, bank, bundle.decision, training)
    card = (tmp_path / "MODEL_CARD.md").read_text()
    assert "| `` <script>\\|`x` # y `` | train |" in card
    assert "trained on synthetic images" in card
    assert "No hospital was held out" in card
    torch.testing.assert_close(Bundle(tmp_path).model.state_dict(), bundle.model.state_dict())
