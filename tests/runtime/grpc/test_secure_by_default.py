"""What a coordinator and the hospitals get if they set nothing."""

import json
import re
import shutil

import pytest
from forking import Forks
from PIL import Image

import fedwin
from fedwin import node, serve
from fedwin.clients.policy import read_policy
from fedwin.configs.command_schema import ServeConfig
from fedwin.configs.resume import compose_served
from fedwin.federation import protocol
from fedwin.federation.secure.layout import MASKED
from fedwin.runtime.grpc import keys as certificates
from fedwin.runtime.grpc.keys import Authority
from fedwin.runtime.grpc.vouching import CERTIFICATES
from fedwin.store.run_folder import RunFolder

PLAIN = "privacy.secure_aggregation=false"
SMALL = ["rounds=1", "data.image_size=32", "data.val_fraction=0.4", "train.epochs=1", "device=cpu"]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Three sites' folders, with red and green images that all differ."""
    root = tmp_path_factory.mktemp("images")
    for place, site in enumerate("abc"):
        for channel, label in enumerate(("red", "green")):
            (root / site / label).mkdir(parents=True)
            for number in range(15):
                bands = [Image.effect_noise((32, 32), 30 + place) for _ in range(3)]
                bands[channel] = bands[channel].point(lambda value: value + 60)
                Image.merge("RGB", bands).save(root / site / label / f"{number}.png")
    return root


def test_two_nodes_sum_a_default_run_securely_and_a_third_keeps_the_model(
    make_kits, images, backbone, tmp_path
):
    kits, weights = make_kits(tmp_path / "kits", *"abc"), shutil.copytree(backbone, tmp_path / "frozen")
    keys = [
        f"kit={kits.server}",
        *SMALL,
        f"probe.model={weights}",
        "held_out=[c]",
        "wait=300",
        "deadline=300",
    ]
    with Forks(tmp_path) as processes:
        nodes = [
            processes.fedwin("node", f"kit={kits.site(name)}", f"data.path={images / name}", "device=cpu")
            for name in "abc"
        ]
        outputs = []
        for name, more in (("plain", [PLAIN]), ("first", []), ("second", ["method=probe"])):
            assert serve.main([*keys, *more, f"out={tmp_path / name}"]) == (name == "plain")
            outputs.append((tmp_path / name / "server.log").read_text())
    plain, first, second = outputs
    assert "a: its policy refuses the request (require_secure_aggregation)" in plain
    assert re.findall(r"Sending the frozen weights .* to (.*)", first) == ["a, b", "c"]
    assert "Sending the frozen weights" not in second

    run = RunFolder(tmp_path / "first")
    assert run.summary()["method"] == "fedwin_plus" and run.summary()["probes"]
    for told in (" ".join(run.summary()["notes"]), nodes[0].output, nodes[1].output):
        assert "work out the other's weights" in told and "work out the other's sums" in told
    for name in "ab":
        sent = [entry for entry in kits.audit(name) if entry.get("weights") or entry.get("statistics")]
        assert {entry["kind"] for entry in sent} == {protocol.CALIBRATE, protocol.TRAIN, protocol.SUMS}
        assert all({*entry["weights"], *entry["statistics"]} == {MASKED} for entry in sent)
    kept = fedwin.load(kits.site("c") / "models" / run.roster().run_id)
    assert kept.model_hash == fedwin.load(run.bundle).model_hash


@pytest.mark.parametrize(
    ("argument", "key"),
    [
        ("held_out=[b]", "held_out"),
        ("method=ga", "method=ga"),
        ("method.bank=per_site", "method.bank=per_site"),
        ("aggregation.rule=median", "aggregation.rule=median"),
        ("aggregation.max_norm=1", "aggregation.max_norm"),
        ("sites_per_round=1", "sites_per_round=1"),
        ("start_with=1", "start_with=1"),
    ],
)
def test_what_cannot_be_summed_stops_and_names_both_keys(kits, argument, key, tmp_path, capsys):
    assert serve.main([f"kit={kits.server}", argument, "wait=0", f"out={tmp_path / 'run'}"]) == 1
    assert re.search(f"{key}.*{PLAIN}", capsys.readouterr().err) and not (tmp_path / "run").exists()


def test_a_flower_app_needs_the_kit_or_the_key(kits, server_keys, tmp_path, capsys):
    keys = [*server_keys, "flower_app=true", "data.sites=[a,b]"]
    assert serve.main([*keys, f"out={tmp_path / 'none'}"]) == 1
    assert re.search(f"kit=.*{PLAIN}", capsys.readouterr().err)
    for secure, key in ((True, f"kit={kits.server}"), (False, PLAIN)):
        run = tmp_path / str(secure)
        assert serve.main([*keys, key, f"out={run}"]) == 0
        resumed = compose_served(ServeConfig, {"resume": str(run), "flower_app": True})
        assert resumed.privacy.secure_aggregation == secure


def test_other_privacy_keys_leave_the_sum_secure(capsys):
    for key in ("privacy.epsilon=8", "privacy={epsilon:8}"):
        assert serve.main(["method=win", key, "dry_run=true"]) == 0
        assert json.loads(capsys.readouterr().out)["privacy"]["secure_aggregation"]


def test_the_first_releases_kits_are_signed_with_the_key_beside_them(kits, server_keys, tmp_path):
    authority = Authority.of(kits.root, None)
    authority.key_file.write_bytes(certificates.private_bytes(authority.key()))
    (kits.server / CERTIFICATES).unlink()
    assert serve.main([f"kit={kits.server}", *server_keys, "flower_app=true", f"out={tmp_path / 'run'}"]) == 0
    assert all(RunFolder(tmp_path / "run").roster().certificates[name] for name in "ab")


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("", (False, 2)),
        ("require_secure_aggregation: false\nmin_summed_sites: 3", (False, 3)),
        ("require_secure_aggregation: true", (True, 3)),
    ],
)
def test_an_older_policy_keeps_its_meaning(text, meaning):
    policy = read_policy(f"format: 1\n{text}".encode())
    assert (policy.require_secure_aggregation, policy.min_summed_sites) == meaning


def test_a_dry_run_shows_the_servers_default(kits, images, capsys):
    kits.set_policy("a", require_secure_aggregation=False)
    assert serve.main(["dry_run=true"]) == 0
    digest = capsys.readouterr().err.split()[-1]
    assert (
        node.main([f"kit={kits.site('a')}", f"data.path={images / 'a'}", "device=cpu", "dry_run=true"]) == 0
    )
    listing = " ".join(capsys.readouterr().out.split())
    assert digest in listing and "only the error" not in listing and "If only two sites" in listing
    assert listing.count("masked: ") == 3 and "masked: any probes' sums" in listing
    assert all(f" {kind}: " in listing for kind in protocol.ALL_KINDS if kind != protocol.OVERVIEW)
