"""Methods, a file each: conversion, what stays private, a training step, how an unseen site predicts."""

import importlib
import pkgutil

import torch
from torch import Tensor, nn

from fedwin import plugins
from fedwin.configs.plan import Plan
from fedwin.configs.schema import MethodConfig, ModelConfig
from fedwin.errors import UserError
from fedwin.methods.base import Batches, Method
from fedwin.models import build_network, load_pretrained
from fedwin.seeding import derive_seed

__all__ = ["Batches", "Method", "build_method", "build_model", "built_in", "shared_weights"]


def built_in() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name != "base")


def build_method(settings: MethodConfig) -> Method:
    if settings._target_:
        factory = plugins.by_target("method._target_", settings._target_)
    elif settings.name in built_in():
        factory = importlib.import_module(f"{__name__}.{settings.name}").METHOD
    else:
        factory = plugins.by_name("method", settings.name)
    if not (isinstance(factory, type) and issubclass(factory, Method)):
        raise UserError(
            f"The method {settings._target_ or settings.name} must subclass fedwin.methods.Method."
        )
    return plugins.call("method.args", factory, settings, **settings.args)


def build_model(
    plan: Plan, method: Method, *, domains: int = 1, start: ModelConfig | None = None
) -> nn.Module:
    """The network with the method's layers, initialised from the plan's seed, or from `start.pretrained`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(plan.seed, "weights"))
        network = build_network(plan.model, len(plan.classes))
        if start is not None:
            load_pretrained(network, start)
        model = method.convert(network, plan.data.image_size, domains)
    return model.to(memory_format=torch.channels_last)


def shared_weights(model: nn.Module, method: Method) -> dict[str, Tensor]:
    """Copies, on the CPU, of the tensors that may leave a site."""
    private = method.private(model)
    return {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in model.state_dict().items()
        if name not in private
    }
