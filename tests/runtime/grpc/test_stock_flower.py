"""The same apps under Flower's own `flower-superlink`, `flower-supernode` and `flwr run`."""

from benchmarks.federations import Processes, StockFederation, wait_until
from fedwin import serve
from fedwin.store.run_folder import RunFolder


def test_a_stock_federation_runs_the_app(make_kits, server_keys, site_keys, simulate, same_weights, tmp_path):
    """A stock SuperNode starts a process for each message, so here it is the site that gets only one."""
    trains, unseen, run = "hospital_01", "hospital_02", RunFolder(tmp_path / "run")
    kits = make_kits(tmp_path / "kits", trains, unseen, plain=True)
    keys = [
        f"data.sites=[{trains},{unseen}]",
        f"held_out=[{unseen}]",
        "rounds=1",
        "privacy.secure_aggregation=false",
    ]
    assert serve.main([*server_keys, *keys, "flower_app=true", "grace=300", f"out={run.path}"]) == 0
    with Processes(tmp_path) as processes:
        stock = StockFederation(processes, kits.root, kits.port)
        stock.register(trains)
        stock.register(unseen)
        processes.fedwin("node", f"kit={kits.site(trains)}", *site_keys)
        stock.supernode(unseen, *(key.replace("=cpu", "='cpu'") for key in site_keys))
        stock.flwr("run", run.path / "flower", "hospitals")
        wait_until(
            lambda: run.finished and not run.undelivered(),
            lambda: "\n".join(one.output[-3000:] for one in processes.started),
        )
    simulated = simulate(tmp_path / "simulated", *keys, "num_clients=1")
    same_weights(run.path, simulated.path)
    assert run.summary()["sites"] == simulated.summary()["sites"]
    assert [entry["kind"] for entry in kits.audit(unseen)] == ["evaluate.score", "query.bundle"]
