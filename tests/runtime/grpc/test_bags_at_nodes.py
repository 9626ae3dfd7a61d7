"""Bags at real nodes, under secure sums."""

import pytest
from forking import Forks

from benchmarks.bags import draw_slides
from fedwin import serve
from fedwin.store.run_folder import RunFolder

SITES = ("a", "b", "new")


@pytest.mark.slow
def test_nodes_train_and_score_by_bag(make_kits, backbone, tmp_path):
    (tmp_path / "slides").mkdir()
    kits, manifest = make_kits(tmp_path / "kits", *SITES), draw_slides(tmp_path / "slides", 30, 4, SITES)
    keys = f"kit={kits.server} held_out=[new] data.bags=true method=fedwin_plus probe.model={backbone}"
    keys += f" rounds=1 device=cpu data.image_size=24 model.args.widths=[8,8,12] wait=100 out={tmp_path}/run"
    with Forks(tmp_path) as processes:
        for name in SITES:
            own = f"kit={kits.site(name)} data.path={manifest} data.columns.bag=slide device=cpu"
            processes.fedwin("node", *own.split())
        assert serve.main(keys.split()) == 0
    run = RunFolder(tmp_path / "run")
    unseen = run.summary()["sites"]["new"]
    assert run.config().privacy.secure_aggregation and run.summary()["probes"]
    assert unseen["images"] == 30 and unseen["score"] is not None
