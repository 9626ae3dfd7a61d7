"""A private round as Opacus's own loop, on fedwin's network, images, augmentation and settings.

Its noise comes from PyTorch's generator, which is Opacus's default. fedwin's comes from the operating system.
"""

import copy
import statistics
import time

import torch
from opacus import PrivacyEngine
from timm.models.resnet import BasicBlock
from torch.utils.data import DataLoader, TensorDataset

import fedwin
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.data import Preprocessing, open_federation
from fedwin.data.augmentation import apply_changes, draw_changes
from fedwin.tasks.classification import Classification


class Copy(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.clone()


def round_seconds(keys: list[str]) -> float:
    """The median time of the rounds after the first."""
    config = compose(RunConfig, keys)
    torch.set_num_threads(config.threads)
    federation = open_federation(config.data, seed=config.seed, num_clients=config.num_clients, held_out=[])
    network, augment, generator, sites = fedwin.network(*keys), config.data.augment, torch.Generator(), []
    for layer in network.modules():  # Opacus's hooks let no layer's output be changed in place
        if hasattr(layer, "inplace"):
            layer.inplace = False
        if isinstance(layer, BasicBlock):  # it adds its shortcut in place, after this unused layer
            layer.drop_path = Copy()
    for site in federation.train.values():
        images = torch.from_numpy(site.images(Preprocessing.of(config.data)).copy())
        targets = torch.from_numpy(Classification(site.classes).targets(site))
        model = copy.deepcopy(network).train()
        private = PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.01, config.train.momentum),
            data_loader=DataLoader(TensorDataset(images, targets), config.train.batch_size),
            noise_multiplier=1.0,
            max_grad_norm=config.privacy.clip,
        )
        sites.append((model, *private))
    weights, seconds = network.state_dict(), []
    for _ in range(config.rounds):
        start = time.perf_counter()
        for model, wrapped, optimiser, loader in sites:
            model.load_state_dict(weights)
            for pixels, targets in loader:
                inputs = apply_changes(pixels, draw_changes(len(pixels), augment, generator), augment)
                torch.nn.functional.cross_entropy(wrapped(inputs), targets).backward()
                optimiser.step()
                optimiser.zero_grad()
        states = [model.state_dict() for model, *_ in sites]
        weights = {name: sum(state[name] for state in states) / len(states) for name in weights}
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])
