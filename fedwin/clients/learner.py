"""The one model of a worker, which every client there uses in turn."""

import ctypes
import functools
import platform

import torch
from torch import Tensor

from fedwin.clients.compliance import check_compliance
from fedwin.clients.dp_sgd import DpSgd
from fedwin.clients.step import Step
from fedwin.configs.plan import Plan
from fedwin.devices import is_gpu
from fedwin.federation.bank import by_layer, layer_widths
from fedwin.federation.protocol import ProtocolError
from fedwin.federation.rounds import copies
from fedwin.federation.tensors import Tensors
from fedwin.methods import Method
from fedwin.models.tuning import remember_features
from fedwin.nn import conditioned_layers, set_bank, set_domain
from fedwin.recipe import Recipe

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
LARGEST_REUSED = 32 << 20  # glibc's own limit
MOST_KEPT = 512 << 20


class Learner:
    """A model with its method and task. `load` overwrites all that varies: no client sees another's."""

    def __init__(self, plan: Plan, domains: int, device: torch.device) -> None:
        self.recipe, self.device = Recipe.of(plan), device
        self.plan, self.task, self.method = plan, self.recipe.task, self.recipe.method
        self.model = self.recipe.model(domains).to(device)
        self.widths = layer_widths(self.model)
        self.roles = self.method.roles(self.model)
        self._tensors = self.model.state_dict()  # shares memory with the model
        self._blank = {name: self._tensors[name].clone() for name in self.roles.private}
        self._shapes = {name: self._tensors[name].shape for name in self.roles.public}
        self._banks: dict[tuple[str, torch.Size], Tensor] = {}
        self._trains_on_features = _features_last(plan, self.method) and remember_features(
            self.model, self.roles.public | self.roles.private, plan.data.augment
        )

    @functools.cached_property
    def step(self) -> Step:
        # Looking an image's features up reads its hash on the host, which a graph cannot.
        return Step(self.recipe, self.model, self.device, may_capture=not self._trains_on_features)

    @functools.cached_property
    def dp_sgd(self) -> DpSgd:
        """The private gradient rule. There is none for a method or a model that does not comply."""
        if self._trains_on_features:  # nor can `vmap` look an image up
            vars(self.model)["forward"].in_training = False
        check_compliance(self.plan, self.method, self.model)
        return DpSgd(self.recipe, self.model)

    def load(self, weights: Tensors, own: Tensors | None = None) -> None:
        """Load the server's weights, then the site's `own` tensors: in place, so that graphs follow."""
        if {name: tensor.shape for name, tensor in weights.items()} != self._shapes:
            raise ProtocolError("the server's weights do not fit the model that its settings describe")
        for name, tensor in (self._blank | weights | (own or {})).items():
            self._tensors[name].copy_(tensor, non_blocking=is_gpu(self.device))

    def split_bank(self, bank: Tensor | None) -> Tensors | None:
        return None if bank is None else by_layer(self.widths, bank.to(self.device))

    def turn_to(self, domain: int, bank: Tensors | None = None) -> None:
        """Use the DSBN of the client's site number `domain`, and that site's bank."""
        set_domain(self.model, domain)
        set_bank(self.model, bank)

    def fix_banks(self) -> tuple[tuple[str, torch.Size], ...]:
        """Move the layers' banks to the buffers that a graph reads, and tell which buffers those are."""
        places = []
        for name, layer in conditioned_layers(self.model).items():
            if (bank := layer.unseen.bank) is not None:
                places.append((name, bank.shape))
                if places[-1] not in self._banks:
                    self._banks[places[-1]] = torch.empty_like(bank)
                layer.unseen.bank = self._banks[places[-1]].copy_(bank)
        return tuple(places)

    def shared(self) -> Tensors:
        return copies(self._tensors, self.roles.public)

    def own(self) -> Tensors:
        return copies(self._tensors, self.roles.local)


def _features_last(plan: Plan, method: Method) -> bool:
    """Whether the backbone gives an image the same features in every round."""
    plain = type(method).convert is Method.convert and method.single_image
    return plan.model.tune == "head" and plan.model.holds_weights and plain


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from handing a step's feature maps back: the next step would fault each page in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, LARGEST_REUSED)
        mallopt(_TRIM_THRESHOLD, MOST_KEPT)
