"""Methods, a file each: conversion, tensor roles, local step, server rule and settings."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from typing import Annotated, Any, get_origin

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from fedwin import plugins
from fedwin.configs.plan import Plan
from fedwin.configs.schema import MethodConfig, ModelConfig
from fedwin.configs.starting_bundle import StartingBundle
from fedwin.errors import UserError, raise_problems
from fedwin.federation.rounds import copies
from fedwin.federation.tensors import Tensors, mismatch
from fedwin.methods.base import Batches, Method, in_place
from fedwin.methods.probe import NoNetwork
from fedwin.models import load_pretrained
from fedwin.models.choice import network_for
from fedwin.models.from_bundle import load_bundle, load_layers
from fedwin.models.tuning import tune_network
from fedwin.nn import channels_last
from fedwin.seeding import derive_seed

__all__ = ["Batches", "Method", "build_method", "build_model", "built_in", "in_place", "shared_weights"]


def built_in() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name != "base")


def is_built_in(settings: MethodConfig) -> bool:
    return not settings._target_ and settings.name in built_in()


def printed_name(name: str) -> str:
    """Return how papers print a built-in method's name. Any other name stays as it is."""
    return importlib.import_module(f"{__name__}.{name}").PRINTED_NAME if name in built_in() else name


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
    if withdrawn := [flag for flag in ("needs_bank", "weighs_by_gap") if getattr(factory, flag, False)]:
        raise UserError(f"{factory.__name__} sets {withdrawn[0]}, which is gone. CHANGELOG.md has the step.")
    raise_problems("Invalid configuration", _argument_problems(factory, settings.args))
    return plugins.call("method.args", factory, settings, **settings.args)


def _argument_problems(factory: type[Method], args: dict[str, Any]) -> Iterator[str]:
    for name, parameter in inspect.signature(factory).parameters.items():
        if name in args and get_origin(parameter.annotation) is Annotated:
            try:
                TypeAdapter(parameter.annotation).validate_python(args[name], strict=True)
            except ValidationError as error:
                yield f"method.args.{name}={args[name]!s:.80}: {error.errors()[0]['msg']}"


def build_model(
    plan: Plan, method: Method, *, domains: int = 1, start: ModelConfig | Tensors | None = None
) -> nn.Module:
    """The network with the method's layers, from the plan's seed, `start.pretrained` or a state dict.

    Frozen weights that every party holds come from `plan.model.pretrained`, where this machine has set it.
    """
    if not plan.has_network:
        return NoNetwork(len(plan.classes))
    if plan.model.holds_weights and plan.model.pretrained:
        if isinstance(start, dict):
            raise UserError(
                f"With model.tune={plan.model.tune}, only model.pretrained gives starting weights."
            )
        start = plan.model
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(plan.seed, "weights"))
        network = network_for(plan)
        stored: Tensors = {}
        if isinstance(start, ModelConfig) and (bundle := StartingBundle.of(start)):
            stored = load_bundle(network, bundle, start, plan)
        elif isinstance(start, ModelConfig):
            load_pretrained(network, start)
        elif start is not None:
            if problem := mismatch(start, network.state_dict()):
                raise UserError(f"The starting weights do not fit the network: {problem}.")
            network.load_state_dict(start)
        tune_network(network, plan)
        model = method.convert(network, plan.data.input_size, domains)
    load_layers(model, stored, plan.model)
    return channels_last(model)


def shared_weights(model: nn.Module, method: Method) -> dict[str, Tensor]:
    """Copies, on the CPU, of all but the private and the held tensors."""
    return copies(model.state_dict(), method.roles(model).public)


def held_weights(model: nn.Module, method: Method) -> dict[str, Tensor]:
    """Copies of those that a bundle needs besides."""
    return copies(model.state_dict(), method.roles(model).held)
