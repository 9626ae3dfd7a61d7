"""Whether a method and a model can train with differential privacy, and if not, why and what can.

`image_gradients` keeps images apart whatever it is given. What needs a batch would quietly become another
method there, and what reads images outside the step would escape the accountant, so both are refused.
"""

import copy
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedwin.clients.dp_sgd import image_gradients, trainable, training_mode
from fedwin.configs.data_schema import BLENDS
from fedwin.configs.plan import Plan
from fedwin.data.augmentation import Transforms
from fedwin.errors import UserError
from fedwin.methods import Method, is_built_in
from fedwin.nn import gated_layers, use_reference
from fedwin.recipe import Recipe
from fedwin.tasks import build_task

OUTSIDE_THE_STEP = ("prepare_site", "contribute", "summary")  # hooks that can read or send more
PROBES = 3
_GATES = "the norms that it inserts in this network share a running mean of the images, without noise"


def check_compliance(plan: Plan, method: Method, model: nn.Module) -> None:
    """Raise a `UserError` with every cause. The method and the model stay as they are."""
    if plan.privacy.epsilon is None or not model.state_dict():  # without tensors, no step reads an image
        return
    method, model = copy.deepcopy((method, model))
    training_mode(model.cpu(), plan.model)
    problems = [*_key_problems(plan)]
    if refusal := _refused_method(plan, method, model):
        problems.append(refusal)
    else:
        problems += [*_hook_problems(method, model), *_batch_norm_problems(plan, method, model)]
    if not problems:
        with torch.random.fork_rng(devices=[]), use_reference():
            problems += _transform_problems(plan)
            problems += [*_mixing_problems(plan, model)] or _gradient_problems(plan, method, model)
    if problems:
        lead = "\n  - " if len(problems) > 1 else " "
        raise UserError(f"privacy.epsilon cannot be kept:{''.join(lead + text for text in problems)}")


def _key_problems(plan: Plan) -> Iterator[str]:
    if plan.method.consistency_on == "features":
        yield (
            "method.consistency_on=features compares each image with the others of its batch. "
            "Use method.consistency_on=logits."
        )
    for key in plan.data.augment.used(*BLENDS):
        yield f"{key} mixes each image with another. Use data.augment.random_erasing."
    if plan.train.graph is True:
        yield "train.graph=true needs batches of fixed sizes, and these are random. Use train.graph=auto."
    if plan.train.precision not in ("auto", "float32"):
        yield f"train.precision={plan.train.precision}: private steps use float32. Leave it at auto."


def _refused_method(plan: Plan, method: Method, model: nn.Module) -> str | None:
    name = plan.method._target_ or plan.method.name
    if is_built_in(plan.method):
        obstacle = (_GATES, "fedavg") if gated_layers(model) else method.dp_obstacle
        if obstacle is None:
            return None
        cause, nearest = obstacle
        return f"method={name}: {cause}. Use method={nearest}."
    if getattr(method, "separates_images", False) is True:
        return None
    return (
        f"the method {name} is not known to treat each image on its own. If it does, give its class "
        "`separates_images = True`. Otherwise use method=win."
    )


def _hook_problems(method: Method, model: nn.Module) -> Iterator[str]:
    more = [hook for hook in OUTSIDE_THE_STEP if getattr(type(method), hook) is not getattr(Method, hook)]
    more += [*sorted(method.disclosures()), *sorted(method.roles(model).local)[:1]]
    if more:
        yield (
            f"the method keeps or sends more than the noisy steps give ({', '.join(more)}), which the "
            "accountant does not cover. Use method=win."
        )


def _batch_norm_problems(plan: Plan, method: Method, model: nn.Module) -> Iterator[str]:
    found = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None)
    ]
    if not found:
        return
    if "stages" not in method.reads:  # it replaces no norm
        remedy = "Use method=group_norm or method=win, which replace it."
    elif plan.method.keep_last or plan.method.stages is not None:
        remedy = f"Use method={plan.method.name} in all stages: method.keep_last=0 method.stages=null."
    else:
        remedy = "Only batch norm on feature maps is replaced. Freeze this one, or use another model."
    others = f" and {len(found) - 1} more" if len(found) > 1 else ""
    yield f"batch norm ({found[0]}{others}) mixes the images of a batch. {remedy}"


def _transform_problems(plan: Plan) -> Iterator[str]:
    """Try a user's transform, which sees the images in turn and could carry one over to the next."""
    if not (name := plan.data.augment.transform.label):
        return
    shape, results = (8, *plan.data.image_shape, 3), []
    pixels = torch.randint(256, shape, dtype=torch.uint8)
    masks = pixels[..., 0] % 2 if plan.data.masks else None
    for first in (pixels[:1], 255 - pixels[:1]):
        torch.default_generator.manual_seed(0)
        results.append(Transforms(plan.data.augment)(torch.cat([first, pixels[1:]]), masks)[0][1:])
    if not torch.equal(*results):
        yield (
            f"data.augment.transform: what {name} makes of an image depends on earlier ones, or on draws "
            "that are not PyTorch's. Use one of torchvision's."
        )


@torch.no_grad()
def _mixing_problems(plan: Plan, model: nn.Module) -> Iterator[str]:
    """Check that, under the same draws, an image's output ignores its neighbour and no buffer moves."""
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    outputs = []
    for seed in range(PROBES):
        torch.default_generator.manual_seed(seed)
        image, neighbour = torch.randn(2, *plan.data.input_shape)
        for other in (neighbour, 1 - 3 * neighbour):
            torch.default_generator.manual_seed(seed)
            outputs.append(model(torch.stack([image, other]))[0])
    if moved := [name for name, buffer in model.named_buffers() if not buffer.equal(before[name])]:
        yield (
            f"the model keeps a running statistic of the images ({moved[0]}), which carries no noise. "
            "Use a model without one, such as model=small with method=win."
        )
    elif not torch.allclose(torch.stack(outputs[::2]), torch.stack(outputs[1::2]), 1e-4, 1e-6):
        yield (
            "the model's output for an image depends on the others of its batch. "
            "Use one that treats each on its own, such as model=small with method=win."
        )


def _gradient_problems(plan: Plan, method: Method, model: nn.Module) -> Iterator[str]:
    if not trainable(model):
        yield "the model has no parameter to train."
        return
    channels, *sides = plan.data.input_shape
    shape = sides if plan.data.masks else (len(plan.classes),) if plan.data.findings else ()
    images, targets = torch.randn(1, channels, *sides), torch.zeros(1, *shape, dtype=torch.long)
    try:
        method.start_round(model)
        method.start_site(model)
        second = images if plan.data.augment.twice else None
        image_gradients(Recipe(plan, build_task(plan), method), model, images, targets, second)
    except RuntimeError as error:
        yield (
            f"PyTorch cannot take each image's gradient of this model and loss ({error!s:.200}). "
            "They must work under torch.func.vmap, as model=small with method=win does."
        )
