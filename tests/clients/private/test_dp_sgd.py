"""DP-SGD's step, against plain autograd on one image at a time."""

from functools import partial

import numpy as np
import pytest
import torch

from fedwin.clients import dp_sgd
from fedwin.clients.dp_sgd import image_gradients, normal, poisson_sample, trainable, training_mode
from fedwin.clients.learner import Learner
from fedwin.clients.step import Batch
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data.augmentation import (
    apply_changes,
    apply_second_draw,
    draw_changes,
    move_masks,
    with_second_draw,
)
from fedwin.errors import UserError
from fedwin.nn import use_reference
from fedwin.nn.draws import Draws
from fedwin.tasks import Criterion

SIDE = 16
PLAIN_SGD = ["train.optimizer=sgd", "train.lr=1", "train.momentum=0", "train.weight_decay=0"]


def learner_of(*keys):
    common = ["privacy.epsilon=8", f"data.image_size={SIDE}", "model.args.widths=[8,8]"]
    learner = Learner(Plan.of(compose(RunConfig, [*common, *keys]), ["0", "1"]), 1, torch.device("cpu"))
    training_mode(learner.model, learner.plan.model)
    learner.step.optimisers.reset()
    learner.method.start_round(learner.model)
    return learner


def batch_of(plan, count):
    generator, augment = torch.Generator().manual_seed(0), plan.data.augment
    pixels = torch.randint(256, (count, SIDE, SIDE, 3), generator=generator, dtype=torch.uint8)
    shape = (SIDE, SIDE) if plan.data.masks else (2,) if plan.data.findings else ()
    changes = with_second_draw(draw_changes(count, augment, generator), augment, generator, plan.data.masks)
    prior = torch.tensor([[0.0, -5.0]])  # which a private step must not use
    return Batch(pixels, torch.randint(2, (count, *shape), generator=generator), changes, prior)


def one_at_a_time(learner, batch):
    """Each image's gradient, flat, from the method's own loss on a batch of one."""
    plan, task, augment, rows = learner.plan, learner.task, learner.plan.data.augment, []
    for pixels, target, changes in zip(*(part.split(1) for part in batch[:3]), strict=True):
        criterion = Criterion(
            task.loss_with(torch.zeros(2), True),
            task.consistency,
            move_masks(target, changes, augment) if plan.data.masks else target,
            apply_second_draw(pixels, changes, augment) if augment.twice else None,
        )
        with use_reference():
            loss = learner.method.loss(learner.model, apply_changes(pixels, changes, augment), criterion)
        rows.append(flat(torch.autograd.grad(loss, list(trainable(learner.model).values()))))
    return torch.stack(rows)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def clipped_sum(learner, batch, sizes=None):
    return flat(learner.dp_sgd.clipped_sums(batch, sizes or [1] * len(batch.pixels)))


@pytest.mark.parametrize(
    "keys",
    [
        ["method=win"],
        ["method=win_win"],
        ["method=group_norm"],
        ["method=fedprox", "model.tune=lora"],
        ["method=win", "method.window.region=speckle", "data.augment.twice=false"],
        ["method=win", "task=segmentation"],
        ["method=group_norm", "task=multilabel", "data.findings=[a,b]"],
    ],
    ids=" ".join,
)
def test_the_sum_is_of_each_images_whole_gradient_clipped(keys, monkeypatch):
    """Both draws and both passes of an image are in its one gradient."""
    monkeypatch.setattr(Draws, "_next", lambda self, device: torch.tensor([[5], [6], [7]]).unbind())
    learner = learner_of(*keys)
    batch = batch_of(learner.plan, 5)
    each = one_at_a_time(learner, batch)
    norms = each.norm(dim=1)
    learner.dp_sgd.clipper.max_grad_norm = clip = norms.median().item()  # so some are clipped, and some not
    expected = (each * (clip / norms).clamp(max=1)[:, None]).sum(0)
    torch.testing.assert_close(clipped_sum(learner, batch), expected, rtol=1e-3, atol=1e-4 * clip)


def test_chunks_change_nothing_and_an_image_moves_the_sum_by_the_clip():
    learner = learner_of("method=group_norm", "privacy.clip=0.01")
    batch = batch_of(learner.plan, 5)
    whole = clipped_sum(learner, batch)
    learner.dp_sgd.chunk = 2
    torch.testing.assert_close(clipped_sum(learner, batch), whole)
    without = clipped_sum(learner, Batch(*(part[1:] for part in batch[:3]), *batch[3:]))
    assert (whole - without).norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("chunk", [1, 2, 3, 7])
def test_a_patients_images_are_averaged_and_clipped_as_one(chunk):
    learner, sizes = learner_of("method=group_norm"), [1, 4, 2]
    batch = batch_of(learner.plan, 7)
    means = torch.stack([own.mean(0) for own in one_at_a_time(learner, batch).split(sizes)])
    learner.dp_sgd.clipper.max_grad_norm = clip = means.norm(dim=1).median().item()
    learner.dp_sgd.chunk = chunk
    expected = (means * (clip / means.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)
    found = clipped_sum(learner, batch, sizes)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * clip)


def test_a_gradient_that_is_not_finite_does_not_betray_its_image(monkeypatch):
    learner = learner_of("method=group_norm")
    spoilt = lambda *given: [g.fill_(torch.nan) for g in image_gradients(*given)]  # noqa: E731
    monkeypatch.setattr(dp_sgd, "image_gradients", spoilt)
    assert not clipped_sum(learner, batch_of(learner.plan, 2)).any()


def test_each_image_has_its_own_window():
    learner = learner_of("method=win")
    images, targets = torch.randn(1, 3, SIDE, SIDE).expand(2, -1, -1, -1), torch.zeros(2, dtype=torch.long)
    first, second = image_gradients(learner.recipe, learner.model, images, targets)[0]
    assert not torch.allclose(first, second)


def test_an_empty_batch_steps_by_noise_that_no_seed_repeats():
    learner, moves = learner_of("method=win", "privacy.clip=0.5", "train.batch_size=10", *PLAIN_SGD), []
    for _ in range(2):
        torch.manual_seed(0)
        before = flat(learner.model.parameters())
        learner.step(partial(learner.dp_sgd, sizes=[], noise_multiplier=3.0), None, torch.tensor(1.0))
        moves.append(flat(learner.model.parameters()) - before)
    assert moves[0].std().item() == pytest.approx(3 * 0.5 / 10, rel=0.1)
    assert abs(torch.corrcoef(torch.stack(moves))[0, 1]) < 0.15


def test_a_step_divides_by_the_expected_size_and_not_by_the_batchs():
    learner = learner_of("method=group_norm", "train.batch_size=10", *PLAIN_SGD)
    batch, before = batch_of(learner.plan, 3), flat(learner.model.parameters())
    total = clipped_sum(learner, batch)
    learner.step(partial(learner.dp_sgd, sizes=[1, 1, 1], noise_multiplier=0.0), batch, torch.tensor(1.0))
    torch.testing.assert_close(before - flat(learner.model.parameters()), total / 10)


def test_a_site_has_no_private_rule_for_a_model_that_mixes_images():
    with pytest.raises(UserError, match="batch norm"):
        clipped_sum(learner_of("method=fedavg"), None, [1])


def test_a_head_learns_privately_from_features_that_are_not_remembered():
    off = ("rotation", "brightness", "contrast", "saturation", "hue", "channel_gain")
    still = [f"data.augment.{key}" for key in ("crop=1", "flip=false", "twice=false")]
    still += [f"data.augment.{key}=0" for key in off]
    learner = learner_of("method=fedavg", "model.tune=head", f"model.weights_sha256={'a' * 64}", *still)
    assert learner.model.forward.in_training
    assert clipped_sum(learner, batch_of(learner.plan, 2)).any()


def test_the_draws_have_their_distributions():
    """They cannot be seeded, so each margin is over six deviations."""
    draws = normal((200_000,))
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((0, 1), abs=0.02)
    assert (draws.abs() > 2).double().mean().item() == pytest.approx(0.0455, abs=0.004)
    samples = [poisson_sample(np.arange(10), 0.2) for _ in range(4000)]
    sizes = np.array([*map(len, samples)])
    assert (sizes == 0).mean() == pytest.approx(0.8**10, abs=0.035)
    assert sizes.var() == pytest.approx(10 * 0.2 * 0.8, abs=0.25)
    assert np.bincount(np.concatenate(samples)) / 4000 == pytest.approx([0.2] * 10, abs=0.045)
