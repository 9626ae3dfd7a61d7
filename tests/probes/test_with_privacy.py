"""Where the probes meet a site's policy, the agreement on classes, and secure sums."""

import shutil

import pytest
from private_node import Node
from support import write_sites

import fedwin
from fedwin.clients.audit import read_audit
from fedwin.clients.disclosure import check_settings
from fedwin.clients.folder import SiteFolder
from fedwin.clients.policy import Policy
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.federation.protocol import BACKBONE, DESCRIBE, EPISODE, FILE, SCORE, SUMS, TOTAL
from fedwin.federation.secure.layout import as_tensor
from fedwin.flower import FedWin
from fedwin.probes.backbone import fetch_weights
from fedwin.probes.model import layout_of
from fedwin.strategies import probing


@pytest.fixture
def node(backbone, tmp_path):
    """It has two usual classes, and one image of a third."""
    config = compose(RunConfig, ["method=probe", f"probe.model={backbone}"])
    images = write_sites(tmp_path / "images", {"a": {"ill": 10, "rare": 1, "well": 10}}) / "a"
    node = Node(tmp_path / "site", images, Plan.of(config, ["ill", "rare", "well"]))
    assert node.ask(BACKBONE, weights={FILE: as_tensor(fetch_weights(config.probe))}).header.holds
    return node


def test_a_class_that_a_request_omits_does_not_enter_the_sums(node):
    counts = layout_of(node.plan).read(node.ask(SUMS).statistics["a"]).counts
    assert counts[2] == 0 and counts[0] == counts[1:].sum()
    for kind in (DESCRIBE, SUMS, SCORE):
        assert node.ask(kind, classes=["ill", "well"]) == "classes"


def test_without_summaries_an_episode_gives_scores_and_no_statistic_of_features(probed):
    def last_episode(site):
        log = read_audit(SiteFolder(probed("policies.a.summaries=false").folder / "sites" / site))
        return [entry for entry in log if entry["kind"] == EPISODE][-1]["header"]["sites"][site]["episode"]

    assert last_episode("a")["scores"] and not last_episode("a")["log_distance"]
    assert last_episode("b")["log_distance"]


def test_no_episode_rests_on_sums_that_are_withheld(node):
    total = {TOTAL: 2 * node.ask(SUMS).statistics["a"]}
    node.agrees(summaries=False)
    assert node.ask(EPISODE, statistics=total, summed=["a"]) == "summaries"


def test_under_secure_sums_a_run_gets_four_episodes(node):
    total = node.ask(SUMS).statistics["a"]
    node.plan.privacy.secure_aggregation = True
    replies = [node.ask(EPISODE, statistics={TOTAL: n * total}) for n in (1, 2, 3, 4, 5, 1)]
    assert [reply == "episodes" for reply in replies] == [False] * 4 + [True, False]


def test_a_usual_policy_admits_the_default_on_oblong_images():
    def check(size):
        config = compose(RunConfig, ["method=fedwin_plus", f"data.image_size={size}"])
        check_settings(Plan.of(config), Policy(max_parameters=None), trains=True)

    check("[128,384]")
    with pytest.raises(UserError, match="max_image_size"):
        check("[32,512]")


def test_a_secure_total_outlasts_a_stop_and_the_loss_of_a_site(common, tmp_path, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    run = tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(probing.Probing, "_episodes", killed)
        fedwin.run(*common, "held_out=[]", "method=probe", "privacy.secure_aggregation=true", out=run)
    (run / "sites/new/ledger.json").write_text("damaged, so that the site fails")
    summary = fedwin.run(resume=run).summary
    assert sorted(summary["probes"]["episodes"]) == ["a", "b", "c"]
    assert not any("solved without" in note for note in summary["notes"])
    assert not (run / probing.KEPT_TOTAL).exists()


def test_a_flower_app_that_lacks_the_frozen_weights_stops_before_it_waits_or_trains(backbone, tmp_path):
    weights = shutil.copytree(backbone, tmp_path / "frozen")
    strategy = FedWin("method=fedwin_plus", f"probe.model={weights}", "privacy.secure_aggregation=false")
    (weights / "model.safetensors").unlink()
    with pytest.raises(UserError, match="frozen"):
        strategy.start(None)
