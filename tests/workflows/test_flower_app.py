"""The strategy and a site in a Flower user's own apps."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from PIL import Image

import fedwin
from benchmarks.federations import BIN, Processes, free_port
from examples.flower_app import flower_app
from examples.flower_app.flower_app import Stripes, make_net
from fedwin import provision
from fedwin.clients.setup import Setup
from fedwin.configs.data_schema import DataConfig
from fedwin.data import Preprocessing
from fedwin.data.datasets import DatasetSite
from fedwin.errors import UserError
from fedwin.flower import FedWin, Hospital, add_hospital
from fedwin.runtime.grid import SimulationGrid
from fedwin.runtime.pool import Pool

APP = Path(flower_app.__file__).parent


class PlainGrid(SimulationGrid):
    """As in Flower's own simulation, nodes have no names, and only a partition-id."""

    get_nodes = Grid.get_nodes

    def __init__(self, app, nodes=3):
        super().__init__([Setup()] * nodes, Pool([]))
        self.app, self.ready = app, []
        for number, context in enumerate(self._contexts.values()):
            context.node_config = {"partition-id": number}

    def push_messages(self, messages):
        ids = super().push_messages(messages := list(messages))
        self.ready += [self.app(each, self._contexts[each.metadata.dst_node_id]) for each in messages]
        return ids

    def pull_messages(self, message_ids):
        ready, self.ready = self.ready, []
        return ready


def grid_of(hospital, nodes=2):
    add_hospital(app := ClientApp(), lambda context: hospital(context.node_config["partition-id"]))
    return PlainGrid(app, nodes)


def test_the_example_learns_through_flowers_loop(tmp_path, monkeypatch):
    assert len(Path(flower_app.__file__).read_text().splitlines()) < 80
    results, start = [], Strategy.start
    monkeypatch.setattr(Strategy, "start", lambda *a, **k: results.append(start(*a, **k)) or results[0])
    torch.manual_seed(0)
    keys = tomllib.loads((APP / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    keys |= {"out": str(tmp_path), "sites": 3}
    flower_app.server_app(PlainGrid(flower_app.client_app), Context(1, 1, {}, RecordDict(), keys))
    assert list(results[0].train_metrics_clientapp) == [1, 2, 3, 4, 5]

    bundle = fedwin.load(tmp_path, model=make_net)
    assert bundle.has_bank
    unseen = [Stripes(7)[index] for index in range(20)]
    found = bundle.predict_many([(255 * image).byte().permute(1, 2, 0).numpy() for image, _ in unseen])
    assert [one.prediction for one in found] == [Stripes.classes[label] for _, label in unseen]


@pytest.mark.slow
def test_flwr_run_runs_the_example_as_it_stands(tmp_path, monkeypatch):
    """Flower joins a Ray of the test's own: one that Flower starts would ask which cloud it is in."""
    ray = pytest.importorskip("ray")
    from fedwin.runtime.ray import ray_session

    monkeypatch.chdir(tmp_path)
    home, port = tmp_path / "flwr", free_port()
    home.mkdir()
    (home / "config.toml").write_text(
        f"[superlink]\ndefault = 'own'\n[superlink.own]\naddress = '127.0.0.1:{port}'\ninsecure = true\n"
    )
    with ray_session(None, 2, 300), Processes(tmp_path) as processes:
        address = ray.get_runtime_context().gcs_address
        assert address.startswith("127.0.0.1:")
        link = [BIN / "flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1", "--port", port]
        processes.start("superlink", *link, FLWR_HOME=str(home), RAY_ADDRESS=address).expect(
            "Uvicorn running"
        )
        run = processes.start("flwr", BIN / "flwr", "run", APP, "--stream", FLWR_HOME=str(home))
        run.expect("The bundle is in")  # `flwr run` exits with 0 after a failure too
    (folder,) = tmp_path.glob("runs/flower-*")
    bundle = fedwin.load(folder, model=make_net)
    assert bundle.has_bank and bundle.plan.classes == ["across", "down"]


def test_start_takes_and_gives_state_dicts_and_sites_keep_their_log(tmp_path):
    def hospital(n):
        keys = {"model": make_net, "folder": tmp_path / str(n), "policy": {"consents": ["control_variates"]}}
        return Hospital(f"s{n}", Stripes(n), **keys)

    first, seen = make_net(2).state_dict(), []
    strategy = FedWin("data.image_size=32", model=make_net, method="scaffold")
    result = strategy.start(grid_of(hospital), ArrayRecord(first), 1, evaluate_fn=lambda _, a: seen.append(a))
    assert seen[0].to_torch_state_dict()["0.weight"].equal(first["0.weight"])
    last = make_net(2)
    last.load_state_dict(result.arrays.to_torch_state_dict())
    assert not last[0].weight.equal(first["0.weight"])
    log = map(json.loads, (tmp_path / "0" / "audit.jsonl").read_text().splitlines())
    assert [entry["kind"] for entry in log] == [
        *["query.describe"] * 3,
        "query.calibrate",
        "train",
        "evaluate",
    ]


@pytest.mark.parametrize(
    ("hospital", "keys", "cause"),
    [
        (lambda n: Hospital("same", Stripes(n), model=make_net), {}, "Two nodes have one name: same"),
        (lambda n: Hospital(f"s{n}", Stripes(n)), {}, r"refuses the request \(plug_ins\)"),
        (lambda n: Hospital(f"s{n}", Stripes(n), model=lambda k: make_net(k)), {}, "top level of a module"),
        (lambda n: Hospital(f"s{n}", Stripes(n), model=make_net), {"outputs": 3}, "has the shape"),
    ],
)
def test_a_mistake_is_named(hospital, keys, cause):
    arrays = ArrayRecord(make_net(**keys).state_dict()) if keys else None
    with pytest.raises(UserError, match=cause):
        FedWin("data.image_size=32", model=make_net).start(grid_of(hospital), arrays)


def test_a_dataset_may_hold_any_usual_form_of_an_item():
    pixels, data = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8), DataConfig(image_size=32)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    items = [(pixels, "b"), (Image.fromarray(pixels), 1, "p"), (tensor, torch.tensor(0), torch.tensor(7))]
    site = DatasetSite("s", [*items, (tensor / 255, np.array([0]))], ["a", "b"], data)
    assert (site.images(Preprocessing.of(data)) == pixels).all()
    assert site.table[["label", "patient"]].values.tolist() == [["b", ""], ["b", "p"], ["a", "7"], ["a", ""]]
    for item, cause in [
        ((tensor / 128 - 1, 0), "Leave Normalize out"),
        ((tensor.permute(1, 2, 0), 0), r"shape \[32, 32, 3\]"),
        ((tensor, 2), "there are 2 classes"),
        ((tensor, 0.5), "as an integer"),
        ({"image": tensor}, r"must be \(image, label\)"),
    ]:
        with pytest.raises(UserError, match=f"Item 1 of the dataset of s: .*{cause}"):
            DatasetSite("s", [items[0], item], ["a", "b"], data)


def test_real_nodes_are_summed_securely_or_the_server_stops(tmp_path, monkeypatch):
    def hospital(n):
        return Hospital(f"s{n}", Stripes(n), model=make_net, folder=tmp_path / f"sites/s{n}", policy={})

    def start(*arguments, **keys):
        FedWin("data.image_size=32", *arguments, model=make_net, **keys).start(
            grid_of(hospital), num_rounds=1
        )

    assert provision.main(["sites=[s0,s1]", "host=127.0.0.1", f"out={tmp_path}"]) == 0
    monkeypatch.setattr("fedwin.flower.SimulationGrid", type(None))  # so that these nodes pass for real
    with pytest.raises(UserError, match=r"Give kit=.*privacy\.secure_aggregation=false"):
        start()
    with pytest.raises(UserError, match=r"rule=median .*privacy\.secure_aggregation=false"):
        FedWin("aggregation.rule=median", kit=tmp_path / "server").start(grid_of(hospital))
    with pytest.raises(UserError, match=r"refuses the request \(require_secure_aggregation\)"):
        start(privacy={"secure_aggregation": False})
    start(kit=tmp_path / "server")
    log = map(json.loads, (tmp_path / "sites/s0/audit.jsonl").read_text().splitlines())
    assert [[*entry["weights"]] for entry in log if entry["kind"] == "train"] == [["masked"]]


def test_a_server_says_that_it_waits_for_nodes(caplog):
    with pytest.raises(UserError, match="2 of 3 sites"):
        FedWin(model=make_net, sites=3).start(PlainGrid(flower_app.client_app, 2), timeout=0.3)
    assert caplog.text.count("2 of sites=3 are here") == 1
