"""Real nodes that hold synthetic CT volumes."""

import json

import pytest
from forking import Forks
from phantoms import phantom, save

from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.workflows.run import run_simulation


@pytest.mark.slow
def test_nodes_train_on_volumes_as_a_simulation_does(make_kits, tmp_path, same_weights):
    data, run = tmp_path / "data", tmp_path / "run"
    for seed, site in enumerate("abc" * 10):
        image, mask = phantom(seed)
        save(data / site / f"imagesTr/scan{seed}.nii.gz", image - 300)
        save(data / site / f"labelsTr/scan{seed}.nii.gz", mask)
    keys = [
        "task=segmentation",
        "held_out=[c]",
        "rounds=1",
        "device=cpu",
        "train.epochs=1",
        "data.val_fraction=0",
    ]
    keys += [
        "model.args.widths=[8,8,8]",
        "method.episodes.steps=1",
        "data.window=[40,400]",
        "min_contributors=2",
        "privacy.secure_aggregation=true",
    ]
    keys += ["data.volumes={enabled:true,channels:[ct],spacing:[2,1.5,3]}"]
    kits = make_kits(tmp_path / "kits", *"abc")
    with Forks(tmp_path) as processes:
        for name in "abc":
            processes.fedwin(
                "node", f"kit={kits.site(name)}", f"data.path={data / name}", "threads=1", "device=cpu"
            )
        server = processes.fedwin(
            "serve", f"kit={kits.server}", *keys, "wait=300", "deadline=300", f"out={run}"
        )
        assert server.wait() == 0, server.output
    twin = run_simulation(
        compose(RunConfig, [*keys, f"data.path={data}", "workers=1", f"out={tmp_path / 'twin'}"]), plots=False
    )
    same_weights(run, twin.path)
    sent = json.loads((run / "summary.json").read_text())["sites"]["c"]["metrics"]
    assert (
        sent == pytest.approx(twin.summary()["sites"]["c"]["metrics"], rel=1e-3)
        and sent["hd95_mm"] is not None
    )
    assert not any("scan" in json.dumps(kits.audit(name)) for name in "abc")
