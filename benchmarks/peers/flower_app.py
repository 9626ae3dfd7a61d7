"""A run of `method=fedavg` or `fedprox` as a plain Flower app: a stock strategy on the Ray simulation engine.

Data, splits, network, augmentation, loss, optimiser, schedule and rounds are fedwin's. Every hospital is
validated in every round, and the best round is scored at every hospital, the unseen ones too. Ray gets
every core, and each actor keeps its model and data between messages. Unlike fedwin, this app checks no
reply, writes no checkpoint, tunes no threshold and draws no report.
"""

import functools
import json
import os

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, FedProx
from torch import Tensor, nn

from fedwin.clients.batches import draw_batches, rate_factor
from fedwin.configs.schema import RunConfig
from fedwin.configs.typed import parse
from fedwin.data import Preprocessing, open_federation, split_site
from fedwin.data.augmentation import apply_changes, draw_changes
from fedwin.models.running import batches_of, logits_of, pick_device
from fedwin.models.small import SmallNet
from fedwin.tasks.classification import Classification

client = ClientApp()


@functools.cache
def _job() -> tuple[RunConfig, Classification, list, torch.device]:
    """The settings, the task, the sites (training ones first) and the device."""
    config = parse(RunConfig, json.loads(os.environ["BENCHMARK_CONFIG"]))
    torch.set_num_threads(config.threads)
    federation = open_federation(
        config.data, seed=config.seed, num_clients=config.num_clients, held_out=config.held_out
    )
    sites = [*federation.train.values(), *federation.unseen.values()]
    return config, Classification(sites[0].classes), sites, pick_device(config.device)


def _hospitals() -> int:
    """How many sites train."""
    config, _, sites, _ = _job()
    return config.num_clients or len(sites) - len(config.held_out)


@functools.cache
def _site(index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Images, targets, training rows and the rows to score."""
    config, task, sites, _ = _job()
    site = sites[index]
    train, validation = split_site(site, val_fraction=config.data.val_fraction, seed=config.seed)
    scored = validation if index < _hospitals() else np.arange(len(site))
    return site.images(Preprocessing.of(config.data)), task.targets(site), train, scored


@functools.cache
def _model() -> nn.Module:
    config, task, _, device = _job()
    torch.manual_seed(config.seed)
    network = SmallNet(len(task.classes), **config.model.args)
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _score(weights: dict[str, Tensor], index: int) -> MetricRecord:
    _, task, _, device = _job()
    images, targets, _, rows = _site(index)
    _model().load_state_dict(weights)
    scores = task.score(logits_of(_model().eval(), batches_of(images, rows, device)), targets[rows])
    return MetricRecord({"auc": scores.score or 0.0, "loss": scores.loss or 0.0, "num-examples": len(rows)})


@client.train()
def train(message: Message, context: Context) -> Message:
    (config, task, _, device), model = _job(), _model()
    index, keys = int(context.node_config["partition-id"]), config.train
    number = int(message.content.config_records["config"]["server-round"])  # type: ignore[arg-type]
    images, targets, rows, _ = _site(index)
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    optimiser = torch.optim.SGD(
        model.parameters(),
        keys.lr,
        keys.momentum,
        weight_decay=keys.weight_decay,
        nesterov=True,
        foreach=True,
    )
    criterion = task.loss(targets[rows], keys.balance, device)
    generator = torch.Generator().manual_seed(number * _hospitals() + index)
    batches = draw_batches([rows], keys, np.random.default_rng([number, index]))
    total = torch.zeros((), device=device)
    mu = message.content.config_records["config"].get("proximal-mu")
    start = [parameter.detach().clone() for parameter in model.parameters()] if mu else []
    model.train()
    for step, (_, batch) in enumerate(batches):
        changes = draw_changes(len(batch), config.data.augment, generator).to(device)
        inputs = apply_changes(torch.from_numpy(images[batch]).to(device), changes, config.data.augment)
        loss = criterion(model(inputs), torch.from_numpy(targets[batch]).to(device))
        if mu:
            pairs = zip(model.parameters(), start, strict=True)
            loss = loss + mu / 2 * sum((now - then).square().sum() for now, then in pairs)
        optimiser.zero_grad()
        loss.backward()
        if keys.clip:
            nn.utils.clip_grad_norm_(model.parameters(), keys.clip, foreach=True)
        progress = (number - 1 + step / len(batches)) / config.rounds
        optimiser.param_groups[0]["lr"] = keys.lr * rate_factor(keys, progress)
        optimiser.step()
        total += loss.detach()
    metrics = MetricRecord({"loss": total.item() / len(batches), "num-examples": len(rows)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    weights = message.content.array_records["arrays"].to_torch_state_dict()
    metrics = _score(weights, int(context.node_config["partition-id"]))
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def main() -> None:
    """Run with the settings in $BENCHMARK_CONFIG, and print each site's score."""
    import joblib
    from flwr.simulation import run_simulation

    from fedwin.runtime.ray import PRIVATE, environment, head_environment, on_loopback

    config, _, sites, device = _job()
    if config.train.optimizer != "sgd" or config.model.name != "small":
        raise SystemExit(
            "The Flower app trains the small net with SGD, and the run that it mirrors does not."
        )
    server, scores = ServerApp(), {}

    @server.main()
    def federate(grid: Grid, context: Context) -> None:
        by_round: dict[int, ArrayRecord] = {}
        nodes = {f"min_{kind}_nodes": _hospitals() for kind in ("available", "train", "evaluate")}
        strategy = FedProx(**nodes, proximal_mu=0.01) if config.method.name == "fedprox" else FedAvg(**nodes)
        result = strategy.start(
            grid,
            ArrayRecord(_model().state_dict()),
            config.rounds,
            evaluate_fn=by_round.__setitem__,
        )
        if len(result.train_metrics_clientapp) < config.rounds:  # FedAvg goes on without failed replies
            raise SystemExit("Some rounds of the Flower app did not train.")
        validated = result.evaluate_metrics_clientapp
        best = max(range(config.rounds, 0, -1), key=lambda number: validated[number]["auc"])
        weights = by_round[best].to_torch_state_dict()
        scores.update({site.name: _score(weights, index)["auc"] for index, site in enumerate(sites)})

    cores = max(joblib.cpu_count(), config.threads)
    resources = {"num_cpus": config.threads, "num_gpus": float(device.type == "cuda")}
    ray = {"client_resources": resources, "init_args": {"address": "local", "num_cpus": cores, **PRIVATE}}
    with on_loopback(), head_environment() as variables, environment(variables):
        run_simulation(server, client, _hospitals(), backend_config=ray)  # type: ignore[arg-type]
    if not scores:
        raise SystemExit("The Flower app did not finish.")
    print(scores)
