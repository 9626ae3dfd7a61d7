"""FedWIN in your own Flower apps, with your own `Dataset` and model. docs/flower.md says how to run it."""

from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedwin.flower import FedWin, Hospital, add_hospital


class Stripes(Dataset[tuple[Tensor, int]]):
    """Synthetic images of two classes. Each site's camera has a tint of its own."""

    classes = ("across", "down")

    def __init__(self, site: int) -> None:
        generator = torch.Generator().manual_seed(site)
        self.tint = 0.3 + 0.5 * torch.rand(3, 1, 1, generator=generator)
        self.noise = 0.2 * torch.rand(60, 3, 32, 32, generator=generator)

    def __len__(self) -> int:
        return len(self.noise)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label, stripes = index % 2, (torch.arange(32) // 4 % 2).expand(32, 32)
        return self.tint * (stripes if label else stripes.T) + self.noise[index], label


def make_net(outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (3, 16, 16):
        layers += [nn.Conv2d(inputs, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, outputs))


def hospital(context: Context) -> Hospital:
    site, kit = int(context.node_config["partition-id"]), context.node_config.get("kit")
    folder = str(kit) if kit else None  # a simulated node needs no kit
    return Hospital(f"site_{site}", Stripes(site), model=make_net, folder=folder, policy={})


client_app = ClientApp()
add_hospital(client_app, hospital)

server_app = ServerApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    keys = context.run_config
    kit = str(keys["kit"]) or None  # real nodes are summed securely, which needs it
    strategy = FedWin("data.image_size=32", model=make_net, sites=int(keys["sites"]), kit=kit)
    result = strategy.start(grid, ArrayRecord(make_net(2).state_dict()), num_rounds=int(keys["rounds"]))
    print(result.evaluate_metrics_clientapp[int(keys["rounds"])])
    out = Path(str(keys["out"]) or f"runs/flower-{context.run_id}").absolute()
    strategy.save_bundle(grid, out)  # all that an unseen hospital needs
    print(f"The bundle is in {out}")
