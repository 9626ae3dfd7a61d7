"""Real nodes that load the frozen weights themselves."""

import json
import shutil

import pytest
from forking import Forks

import fedwin

A, B = "hospital_01", "hospital_02"


@pytest.mark.slow
def test_nodes_adapt_their_own_copies_of_a_transformer(
    make_kits, site_keys, server_keys, tmp_path, same_weights
):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, patch_size=8)
    Dinov2Model(config).save_pretrained(tmp_path / "dino")
    kits, run = make_kits(tmp_path / "kits", A, B, plain=True), tmp_path / "run"
    keys = [key for key in server_keys if not key.startswith(("model.", "method."))]
    keys += [f"kit={kits.server}", "method=fedavg", f"model.name={tmp_path / 'dino'}", "model.tune=lora"]
    keys += [f"held_out=[{B}]", "wait=300", "deadline=300", "privacy.secure_aggregation=false"]
    with Forks(tmp_path) as processes:
        for name in (A, B):
            processes.fedwin("node", f"kit={kits.site(name)}", *site_keys)
        refused = processes.fedwin("serve", *keys, f"out={tmp_path / 'refused'}")
        assert refused.wait() != 0 and "refuses the request (weights)" in refused.output
        for name in (A, B):
            kits.set_policy(name, weights=[str(shutil.copytree(tmp_path / "dino", tmp_path / name))])
        server = processes.fedwin("serve", *keys, f"out={run}")
        assert server.wait() == 0, server.output
    received = [json.loads(line) for line in (run / "received.jsonl").read_text().splitlines()]
    assert {entry["weights"] for entry in received if entry["kind"] == "train"} == {2 + 2 * 4}
    (kept,) = (kits.site(B) / "models").iterdir()
    shutil.copytree(kept, tmp_path / "kept" / "model")
    same_weights(run, tmp_path / "kept")
    assert fedwin.load(kept).classes == ["glaucoma", "normal"]
