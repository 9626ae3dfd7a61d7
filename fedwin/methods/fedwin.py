"""FedWIN: a private DSBN view for the site, and a window-mixed DCN view for unseen sites.

Its server pools the sites' summaries into the bank, and fits DCN's standardisation auto-encoders from them
alone, in meta-episodes (DCN Eq. 6-9). In each, one site is the meta-target and the others are the
meta-source. Per-image moments are drawn from the target's summary, and the auto-encoders learn to
recover the target's statistics from them.
"""

from dataclasses import replace

import torch
from pydantic import StrictBool
from torch import Tensor, nn

from fedwin.configs.schema import MethodConfig, RunConfig
from fedwin.errors import UserError
from fedwin.federation.aggregators import Combination
from fedwin.federation.bank import Bank, by_layer, contributors, episode_summaries, episodes_due, layer_widths
from fedwin.federation.rounds import RuleState, ServerRound, State, copies
from fedwin.federation.tensors import Tensors
from fedwin.methods.base import LATE_STAGES, Batches
from fedwin.methods.win import GateRule
from fedwin.nn import (
    Conditioning,
    FedWinNorm2d,
    WindowNorm2d,
    calibrate,
    conditioned_layers,
    draw_shift,
    find_stages,
    forward_views,
    gated_layers,
    private_names,
    set_view,
    standardisation_error,
    summary_row,
    widen,
)
from fedwin.nn.base import BatchNorm
from fedwin.nn.gated import HIDDEN
from fedwin.nn.structure import STAGES
from fedwin.seeding import derive_seed
from fedwin.tasks import Criterion
from fedwin.words import counted

UNNOISED = "its DSBN takes statistics over a batch, and its summaries of the images carry no noise"
SAFE_CONTRIBUTORS = 3
REACH = 3.5  # of an episode's shift, in spreads: where sites do not differ, the best constant w is then 0.8
LARGEST_LOG_SHIFT = 10.0  # a channel that is dead in some images has a spread that would overflow a variance


class BankRule(GateRule):
    """The server's rule for a model with DCN layers."""

    can_do_without_bank = True

    def check(self, config: RunConfig, sites: int) -> None:
        super().check(config, sites)
        if sites < config.min_contributors and not self.can_do_without_bank:
            raise UserError(
                f"method={self.settings.name} needs two training sites or more. Its bank needs "
                f"min_contributors={config.min_contributors} that send a summary, and has {sites}. "
                "Use method=fedwin, or add sites."
            )

    def disclosures(self) -> set[str]:
        return super().disclosures() | ({"per_site_bank"} if self.settings.bank == "per_site" else set())

    def server_start(self, state: State, server: ServerRound) -> State:
        summaries = self._poolable(state.summaries, {}, server)
        if 0 < len(contributors(summaries)) < SAFE_CONTRIBUTORS:
            server.note(
                "Only two sites fill the bank, so the bank that each receives is the other's own row."
            )
        state = super().server_start(replace(state, summaries=summaries), server)
        if not gated_layers(server.model):
            return state
        # A pretrained network trains for few rounds, so w is fitted before the gates first open.
        return self._after_episodes(self._with_references(state, server.model), server)

    def banks(self, state: RuleState) -> Bank:
        return Bank(state.summaries, self.settings.bank)

    def server_step(self, state: State, combined: Combination, server: ServerRound) -> State:
        summaries = self._poolable(combined.summaries, state.summaries, server)
        state = replace(super().server_step(state, combined, server), summaries=summaries)
        return self._after_episodes(self._with_references(state, server.model), server)

    def _with_references(self, state: State, model: nn.Module) -> State:
        """Point each inserted layer at the pool of all sites, which tells a site no more than its bank."""
        gated = gated_layers(model)
        if not gated or (pool := self.banks(state).without()) is None:
            return state
        rows = by_layer(layer_widths(model), pool[:, :2].mean(0))
        references = {f"{name}.reference": rows[key] for name in gated if (key := f"{name}.norm") in rows}
        return replace(state, weights=state.weights | references)

    def _after_episodes(self, state: State, server: ServerRound) -> State:
        summaries, keys = state.summaries, self.settings
        if not episodes_due(keys, server.number):
            return state
        if not (
            sites := episode_summaries(summaries, derive_seed(server.config.seed, "sites", server.number))
        ):
            return state
        server.model.load_state_dict(state.weights, strict=False)
        seed = derive_seed(server.config.seed, "episodes", server.number)
        server.record("episode_loss", run_episodes(server.model, sites, keys, seed))
        return replace(state, weights=copies(server.model.state_dict(), state.weights))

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


class FedWin(BankRule):
    dp_obstacle = UNNOISED, "win_win"
    reads: tuple[str, ...] = ("keep_last", "stages", "early_win", "window", "dcn", "bank", "episodes")
    reads += ("objective", "consistency", "consistency_on", "detach_plain", "gate")

    def __init__(self, settings: MethodConfig, detach_site: StrictBool = False) -> None:
        """With `detach_site`, the consistency loss leaves the site view alone."""
        super().__init__(settings)
        self.detach_site = detach_site or settings.detach_plain  # its name in the first release

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        keys, stages = self.settings.dcn, find_stages(network, image_size)
        conditioning = Conditioning(
            standardise=keys.standardise,
            rescale=keys.rescale,
            scale_free=keys.scale_free,
            start_weight=keys.start_weight,
            bank_noise=keys.bank_noise,
            hidden=None if stages else HIDDEN,
        )
        first_late = max(stages.values(), default=STAGES - 1) + 1 - LATE_STAGES

        def build(bn: BatchNorm, stage: int) -> nn.Module:
            if self.settings.early_win and stage < first_late:
                return WindowNorm2d(bn.num_features, window=self.window, eps=bn.eps)
            return FedWinNorm2d(
                bn.num_features, window=self.window, conditioning=conditioning, domains=domains, eps=bn.eps
            )

        model = self.replace_norms(network, image_size, build)
        if not conditioned_layers(model):
            raise UserError(
                "These stages all get WIN alone, which leaves none for DSBN and DCN. "
                "Set method.early_win=false, or use method=win_win."
            )
        return model

    def stages_kept(self, network: nn.Module, image_size: int) -> int:
        """With `early_win`, WIN alone has all stages but the late ones, and DCN needs the first of those."""
        kept = super().stages_kept(network, image_size)
        return kept - 1 if kept == LATE_STAGES and self.settings.early_win else kept

    def private(self, model: nn.Module) -> set[str]:
        return private_names(model)

    def prepare_site(self, model: nn.Module, batches: Batches) -> None:
        """Start DSBN from the shared scale and shift, maybe pretrained, and the site's statistics."""
        for layer in conditioned_layers(model).values():
            layer.site.current.weight.data.copy_(layer.unseen.weight)
            layer.site.current.bias.data.copy_(layer.unseen.bias)
        calibrate(model, batches())

    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        with self.disagreement(model, criterion) as divergence:
            site, unseen, regression = forward_views(model, images, criterion.second)
        loss = (criterion(site) + criterion(unseen)) / 2 + self.settings.dcn.regression * regression
        if self.settings.objective == "win_win":
            target = site.detach() if self.detach_site else site
            loss = loss + self.settings.consistency * divergence(unseen, target)
        return loss

    def site_view(self, model: nn.Module) -> nn.Module:
        set_view(model, "site")
        return model.eval()

    def unseen_view(self, model: nn.Module, batches: Batches) -> nn.Module:
        set_view(model, "unseen")
        return model.eval()


def run_episodes(model: nn.Module, summaries: Tensors, keys: MethodConfig, seed: int) -> float:
    """Train the model's standardisers in place on two summaries or more, and return the mean loss."""
    generator = torch.Generator().manual_seed(seed)
    bank = Bank(summaries, keys.bank)
    standardisers = nn.ModuleList(layer.unseen.standardiser for layer in conditioned_layers(model).values())
    optimiser = torch.optim.Adam(standardisers.parameters(), keys.episodes.lr, fused=True)
    spread = moment_spread(summaries) if keys.episodes.shift == "spread" else None
    total = 0.0
    for _ in range(keys.episodes.steps):
        target = bank.sites[int(torch.randint(len(bank.sites), (), generator=generator))]
        source = bank.without(target)
        assert source is not None
        loss = episode_loss(model, summaries[target], source, keys, generator, spread)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        total += loss.item()
    return total / keys.episodes.steps


def moment_spread(summaries: Tensors) -> Tensor:
    """The deviation of per-image means and log-variances, between and within sites together: [2, C]."""
    sites = torch.stack([summaries[name] for name in sorted(summaries)]).double()
    return (sites[:, [0, 2]].var(0) + sites[:, [1, 3]].square().mean(0)).sqrt().float()


def episode_loss(
    model: nn.Module,
    summary: Tensor,
    source: Tensor,
    keys: MethodConfig,
    generator: torch.Generator,
    spread: Tensor | None = None,
) -> Tensor:
    """The error of the statistics inferred for images drawn from `summary`, given the bank `source`.

    The training sites differ less than an unseen one may, so each image moves, with its target, by a
    random shift of strength `episodes.widen`: in units of `spread` if given, or else of a fixed size.
    """
    count, channels = keys.episodes.images, summary.shape[1]
    normal = torch.randn(2, count, channels, generator=generator)
    mean, var = summary[0] + summary[1] * normal[0], (summary[2] + summary[3] * normal[1]).exp()
    target_mean, target_var = summary_row(summary[:4])
    if spread is None:
        shift, unit_var = draw_shift(count, channels, keys.episodes.widen, generator), target_var
    else:
        reach = REACH * keys.episodes.widen * torch.rand(count, 1, generator=generator)
        shift = reach * spread[:, None] * torch.randn(2, count, channels, generator=generator)
        shift[1].clamp_(-LARGEST_LOG_SHIFT, LARGEST_LOG_SHIFT)
        unit_var = torch.ones(channels)
    mean, var = widen(mean, var, shift, unit_var)
    target_mean, target_var = widen(target_mean, target_var, shift, unit_var)

    widths = list(layer_widths(model).values())
    columns = (part.split(widths, dim=-1) for part in (mean, var, source[:, 0], source[:, 1]))
    layers = conditioned_layers(model).values()
    inferred = [layer.unseen.standardiser(*inputs) for layer, *inputs in zip(layers, *columns, strict=True)]
    inferred_mean, inferred_var = (torch.cat(parts, dim=-1) for parts in zip(*inferred, strict=True))
    return standardisation_error(inferred_mean, inferred_var, target_mean, target_var, keys.dcn.scale_free)


METHOD = FedWin
PRINTED_NAME = "FedWIN"
