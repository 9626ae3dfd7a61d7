"""What a method can change, at a site and on the server. The defaults are FedAvg's.

A model with DCN layers also gets its bank and episodes, and one with inserted layers has their gates opened.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedwin.configs.schema import MethodConfig, RunConfig
from fedwin.errors import UserError
from fedwin.federation.aggregators import Combination, Terms
from fedwin.federation.bank import Bank, contributors
from fedwin.federation.episodes import conditioned
from fedwin.federation.rounds import Extras, Roles, RuleState, ServerRound, SiteRound, State
from fedwin.federation.tensors import Tensors
from fedwin.nn import (
    Window,
    conditioned_layers,
    convert,
    find_stages,
    gated_layers,
    nt_xent,
    record_features,
    summarise,
)
from fedwin.nn.base import AnyBatchNorm
from fedwin.tasks import Criterion
from fedwin.tasks.base import apart, joined
from fedwin.words import counted

# Each call starts a new pass over a site's unaugmented images.
Batches = Callable[[], Iterable[Tensor]]

LATE_STAGES = 3  # by default, these keep batch norm
OPENING_ROUNDS = 2
SAFE_CONTRIBUTORS = 3
ON_BATCH_NORM = "it is built on batch norm, whose statistics mix the images of a batch"
MIXES_STYLES = "it mixes each image's style with another's"

Hook = TypeVar("Hook", bound=Callable[..., None])
Stage = TypeVar("Stage")


def in_place(hook: Hook) -> Hook:
    """Return the hook as it is. The mark tells a reader that it writes only into tensors that last."""
    return hook


def _reads_second(code: CodeType) -> bool:
    """A lambda, a comprehension or an inner function has code of its own, among the constants."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return "second" in code.co_names or any(map(_reads_second, inner))


def _with_both_draws(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`loss`, given the two draws apart if its code reads `criterion.second`, and else as one batch."""
    arrange = apart if _reads_second(inspect.unwrap(loss).__code__) else joined

    @functools.wraps(loss)
    def arranged(method: "Method", model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        return loss(method, model, *arrange(images, criterion))

    vars(arranged)["has_both_draws"] = True
    return arranged


class Method:
    """Subclass it and override what differs.

    `method.args` become the constructor's keywords, and are checked against any `Annotated` types. One
    object serves several sites in turn, so what must outlast a round goes in `Extras.memory` or `RuleState`.
    """

    single_image = True  # False if an unseen site needs many images before it can predict
    can_do_without_bank = True  # False if too few sites for a bank must stop the run
    reads: tuple[str, ...] = ()  # the keys under `method.` that it uses, besides `args`
    # These two speak for built-in methods alone. A plug-in needs `train.graph=true` or `separates_images`.
    capturable = True  # False if a CUDA graph of its step would not do the same each time
    dp_obstacle: tuple[str, str] | None = None  # why DP-SGD cannot serve it, and the nearest method it can
    refusal: str | None = (
        None  # why no new run may use the network that `convert` made. Stored ones still open
    )

    def __init__(self, settings: MethodConfig) -> None:
        self.settings = settings

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not hasattr(cls.loss, "has_both_draws"):
            cls.loss = _with_both_draws(cls.loss)  # type: ignore[method-assign]

    def check(self, config: RunConfig, sites: int) -> None:
        """Raise a `UserError` if it cannot serve this run, which has so many training sites."""
        if sites < config.min_contributors and not self.can_do_without_bank:
            raise UserError(
                f"method={self.settings.name} needs two training sites or more. Its bank needs "
                f"min_contributors={config.min_contributors} that send a summary, and has {sites}. "
                "Use method=fedwin, or add sites."
            )

    def disclosures(self) -> set[str]:
        """The names of what it shares beyond the usual, such as its terms. Each needs a site's consent."""
        return {"per_site_bank"} if self.settings.bank == "per_site" else set()

    # The model

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        """Change the network's layers. `domains` is the number of sites in this client: 1 unless pooled."""
        return network

    def private(self, model: nn.Module) -> set[str]:
        """The names of the tensors that never leave a site."""
        return set()

    def kept(self, model: nn.Module) -> set[str]:
        """The names of the local tensors: a site goes on from its own values of them."""
        return self.private(model)

    def roles(self, model: nn.Module) -> Roles:
        """The rest of the package learns each tensor's role from here alone."""
        return Roles.of(model, self.private(model), self.kept(model))

    # A site, in the order of the calls

    def prepare_site(self, model: nn.Module, batches: Batches) -> None:
        """Set a site's private tensors up, once, before it first trains."""

    def receive(self, model: nn.Module, site: SiteRound) -> None:
        """Take in what the server broadcast, and what the site remembers."""

    def start_round(self, model: nn.Module) -> None:
        """Called when the model holds the server's weights and is about to train."""

    def start_site(self, model: nn.Module) -> None:
        """Called in training when the model has been turned to another site's DSBN and bank."""

    @_with_both_draws
    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        """A batch's loss, of which `criterion(logits)` is the task's.

        With `data.augment.twice`, `images` holds both draws and `criterion` adds their disagreement. An
        override that reads `criterion.second` gets the second draw there instead, and combines them itself.
        """
        return criterion(model(images))

    def contribute(self, model: nn.Module, site: SiteRound) -> Extras:
        """What the site sends and remembers after training, besides its weights."""
        return Extras()

    def summary(self, model: nn.Module, batches: Batches) -> dict[str, Tensor]:
        """Each DCN layer's summary of the site, from which the server makes the bank."""
        return summarise(model, batches())

    def site_view(self, model: nn.Module) -> nn.Module:
        """The model with which a training site predicts."""
        return model.eval()

    def unseen_view(self, model: nn.Module, batches: Batches) -> nn.Module:
        """The model with which an unseen site predicts. A method that adapts must return a copy."""
        return model.eval()

    # The server, in the order of the calls

    def server_start(self, state: State, server: ServerRound) -> State:
        """The state before round 1, from the first weights and any first summaries."""
        state = replace(state, summaries=self._poolable(state.summaries, {}, server))
        if 0 < len(contributors(state.summaries)) < SAFE_CONTRIBUTORS:
            server.note(
                "Only two sites fill the bank, so the bank that each receives is the other's own row."
            )
        return conditioned(state, self.banks(state), self.settings, server)

    def broadcast(self, state: RuleState, model: nn.Module) -> Terms:
        """What every site gets with the weights when it trains. It replies with terms of the same shapes."""
        return {}

    def banks(self, state: RuleState) -> Bank:
        """What the sites' DCN layers draw on, and the bundle's."""
        return Bank(state.summaries, self.settings.bank)

    def weigh(self, state: RuleState, server: ServerRound) -> dict[str, float]:
        """Each training client's share of the combination. They need not sum to 1."""
        equal = server.config.weighting == "equal"
        return {client: 1.0 if equal else float(images) for client, images in server.images.items()}

    def server_step(self, state: State, combined: Combination, server: ServerRound) -> State:
        """The next state, from the sites' `combined` contributions."""
        weights = combined.weights | self._openings(server)
        summaries = self._poolable(combined.summaries, state.summaries, server)
        state = replace(state, weights=weights, summaries=summaries)
        return conditioned(state, self.banks(state), self.settings, server)

    def observe(self, state: State, own: dict[str, float], new: dict[str, float]) -> State:
        """Learn from the sites' validation losses: with their `own` weights, if sent, and with the `new`."""
        return state

    def _openings(self, server: ServerRound) -> Tensors:
        """How far the gates of inserted layers are open. They start shut, and open over the first rounds.

        The task loss would not open them: it sees only training sites, and the head fits the shut network.
        """
        steps = min(server.number, OPENING_ROUNDS, server.config.rounds - 1)  # training must follow each
        opening = self.settings.gate.open * steps / OPENING_ROUNDS
        return {f"{name}.opening": torch.tensor([opening]) for name in gated_layers(server.model)}

    def _poolable(self, fresh: Tensors, last: Tensors, server: ServerRound) -> Tensors:
        """This round's summaries if there are enough to pool, and otherwise those of the last bank."""
        count = len(contributors(fresh))
        if count >= server.config.min_contributors or not conditioned_layers(server.model):
            return fresh
        if last:
            server.note(
                f"Round {server.number} keeps the last bank: only {counted(count, 'site')} sent a summary."
            )
        else:
            self.check(server.config, count)
            effect = "the unseen view fixes w = 1, which is plain WIN"
            if gated_layers(server.model):
                effect = "the inserted DSBN and DCN stay the identity (method=win_win_early needs no bank)"
            server.note(f"Too few sites sent a summary to make a bank, so {effect}, and no episodes run.")
        return last

    # For subclasses

    def replace_norms(
        self, network: nn.Module, image_size: int, build: Callable[[Any, int], nn.Module]
    ) -> nn.Module:
        """Put `build(bn, stage)` in the place of each batch norm in the configured stages."""
        stages = self.settings.stages
        kept = self.stages_kept(network, image_size) if stages is None else None
        model = convert(network, build, image_size=image_size, stages=stages, keep_last=kept)
        for layer in gated_layers(model).values():
            layer.speed = self.settings.gate.speed
        return model

    def early_stages(self, stages: Sequence[Stage]) -> Sequence[Stage]:
        """All but the last `method.keep_last`. If that leaves none, it sets `refusal`."""
        kept = self.settings.keep_last
        if kept >= len(stages):
            self.refusal = (
                f"method.keep_last={kept} leaves method={self.settings.name} no stage to change, as this "
                f"model has {counted(len(stages), 'stage')}. Set it to {len(stages) - 1} or less."
            )
        return stages[: -kept or None]

    def stages_kept(self, network: nn.Module, image_size: int) -> int:
        """How many of the last stages `replace_norms` leaves alone. The default suits shallow nets too."""
        kept = self.settings.keep_last
        if kept == LATE_STAGES and 0 < (count := len(set(find_stages(network, image_size).values()))) <= kept:
            return count - 1
        return kept

    @property
    def window(self) -> Window | None:
        keys = self.settings.window
        if not keys.enabled:
            return None
        return Window(keys.region, keys.ratio, keys.alpha, keys.mix, keys.moments, keys.noise)

    @contextmanager
    def disagreement(
        self, model: nn.Module, criterion: Criterion
    ) -> Iterator[Callable[[Tensor, Tensor], Tensor]]:
        """The consistency loss of two views' logits, for the passes made inside: see `consistency_on`."""
        if self.settings.consistency_on == "logits":
            yield criterion.consistency
            return
        with record_features(model) as features:
            yield lambda logits, _: nt_xent(*torch.cat(features)[-2 * len(logits) :].chunk(2))


def batch_norm_names(model: nn.Module) -> set[str]:
    """The names of all tensors of ordinary batch norm, found by type."""
    norms = ((path, module) for path, module in model.named_modules() if isinstance(module, AnyBatchNorm))
    return {f"{path}.{name}" for path, module in norms for name in module.state_dict()}
