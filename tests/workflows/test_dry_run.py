"""A node's dry run, in which the real server works with the site and invented peers."""

import json

import pytest

from fedwin import provision
from fedwin.cli.outgoing import print_dry_run
from fedwin.clients.plain_words import NOISY, READABLE
from fedwin.configs.command_schema import NodeConfig
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.federation import protocol
from fedwin.workflows.dry_run import dry_run

SECURE = "privacy.secure_aggregation=true"


@pytest.fixture
def rehearse(tiny, tmp_path):
    def run(*keys, policy=""):
        assert provision.main(["sites=[a]", "host=127.0.0.1", f"out={tmp_path}"]) == 0
        (tmp_path / "sites/a/policy.yaml").write_text(f"format: 1\n{policy}")
        (tmp_path / "settings.json").write_text(Plan.of(compose(RunConfig, [*tiny, *keys])).to_json())
        own = [key for key in tiny if key.startswith("data.synthetic.m")]
        more = [f"kit={tmp_path}/sites/a", "dry_run=true", f"settings={tmp_path}/settings.json"]
        return dry_run(compose(NodeConfig, [*own, *more]))

    return run


def answered(entries):
    assert not [entry for entry in entries if "error" in entry]
    return [entry["kind"] for entry in entries]


@pytest.mark.parametrize(
    "keys",
    [
        [SECURE, "method=dcn", "weighting=equal", "aggregation.max_share=0.5"],
        [SECURE, "method=group_norm", "privacy.epsilon=2"],
        ["task=segmentation", "model=unet", "method=fedavg"],
    ],
)
def test_a_site_answers_every_request_of_a_run(rehearse, keys):
    result = rehearse(*keys)
    assert set(answered(result.training)) >= set(protocol.KINDS)
    assert answered(result.unseen) == [protocol.SCORE, protocol.BUNDLE]


def test_a_site_that_only_scores_gets_the_peers_probes(rehearse, backbone):
    result = rehearse(SECURE, "method=probe", f"probe.model={backbone}", policy="roles: [evaluate]")
    assert not result.training and not result.joins_pairs
    assert answered(result.unseen) == [protocol.BACKBONE, protocol.SCORE, protocol.BUNDLE]


def test_the_listing_goes_on_after_a_site_has_dropped_out_of_a_sum(rehearse):
    result = rehearse(SECURE, "method=fedavg", "train.lr=1000000", "train.clip=0")
    errors = {entry["kind"]: entry["error"]["reason"] for entry in result.training if "error" in entry}
    assert errors == {protocol.TRAIN: "update_range"}
    assert [entry["kind"] for entry in result.training[-2:]] == [protocol.SCORE, protocol.BUNDLE]


def test_a_site_that_trains_alone_would_send_no_weights(rehearse):
    result = rehearse(SECURE, "method=local")
    assert {protocol.TRAIN, protocol.SCORE} <= set(answered(result.training))
    assert not any(entry["weights"] for entry in result.training) and not result.unseen


def test_a_study_shows_its_overview_and_each_method_by_itself(tiny, tmp_path, capsys):
    """The first method sends a held-out site nothing, and only the last adds noise."""
    assert provision.main(["sites=[a]", "host=127.0.0.1", f"out={tmp_path}"]) == 0
    (tmp_path / "sites/a/policy.yaml").write_text("format: 1\n")
    methods = ["method=local"], ["method=fedavg"], ["method=group_norm", "privacy.epsilon=2"]
    plans = [Plan.of(compose(RunConfig, [*tiny, *keys])).to_dict() for keys in methods]
    (tmp_path / "study.json").write_text(json.dumps({"format": 1, "study": plans}))
    own = [key for key in tiny if key.startswith("data.synthetic.m")]
    more = [f"kit={tmp_path}/sites/a", "dry_run=true", f"settings={tmp_path}/study.json"]
    result = dry_run(compose(NodeConfig, [*own, *more]))
    assert answered(result.training)[0] == protocol.OVERVIEW
    assert result.training[0]["header"]["site"]["images"] is None  # as one of its runs is private
    assert answered(result.unseen) == [protocol.OVERVIEW, *[protocol.SCORE, protocol.BUNDLE] * 2]
    capsys.readouterr()
    print_dry_run(result)
    summary = " ".join(capsys.readouterr().out.partition("Every message, in full")[0].split())
    noisy, _, exact = summary.partition(NOISY)[2].partition(f"{READABLE} - Outside any run")
    assert all("The model's weights after training" in part for part in (noisy, exact))
    assert "(local, fedavg, group_norm, " in summary
