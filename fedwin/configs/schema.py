"""The typed keys of a training run. A field's docstring is the key's text in `--help` and the manual."""

import functools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from fedwin.configs.data_schema import DataConfig, LabelKind
from fedwin.configs.typed import (
    Amount,
    Count,
    Device,
    Keys,
    Natural,
    NonNegative,
    Number,
    Positive,
    Share,
    Threads,
    Whole,
    must_be,
    parse,
)
from fedwin.trees import flatten, read_yaml

# How a message that refuses a secure run ends.
OR_PLAIN = "set privacy.secure_aggregation=false, which shows the server each site's weights"

OWN_MODELS = ("small", "unet", "osnet")  # any other name is timm's, or a plug-in's
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
HUB = "hf-hub:"
MOST_LAYERS = 200
DEFAULT_BACKBONE = "facebook/dinov2-small"
PROBING_METHODS = ("probe", "fedwin_plus")
LABEL_KINDS: dict[str, LabelKind] = {"ordinal": "grades", "regression": "numbers"}  # by task

Means = Annotated[list[Number], Field(min_length=3, max_length=3), must_be("three numbers")]
Deviations = Annotated[list[Positive], Field(min_length=3, max_length=3), must_be("three numbers above 0")]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$"), must_be("64 hexadecimal digits")]
Decoder = Literal["unet", "unetplusplus", "fpn", "deeplabv3plus", "manet", "linknet", "segformer", "upernet"]
GroupBy = Annotated[str | list[str] | None, must_be("a column's name, or a [list] of them")]
Prevalence = Annotated[Number, Field(gt=0, lt=1), must_be("a share between 0 and 1, such as 0.02 for 2%")]


def columns_of(group_by: GroupBy) -> list[str]:
    """The columns that `group_by` names, each once."""
    return [group_by] if isinstance(group_by, str) else list(dict.fromkeys(group_by or []))


@dataclass
class PrivacyConfig(Keys):
    secure_aggregation: bool = False
    """Mask each site's weights and summaries, so that the server learns only sums. On for real nodes."""
    epsilon: Annotated[Number, Field(ge=0.05, le=1000)] | None = None
    """Train with differential privacy: the most that the whole run may cost each patient or image."""
    delta: Annotated[Number, Field(ge=1e-12, le=0.01)] = 1e-5
    """The chance that `epsilon` does not hold. Keep it well under one over a site's number of images."""
    clip: Positive = 1.0
    """With `epsilon`, each patient's or image's gradient is scaled down to this norm, and noise to match."""

    def conflicts(self) -> Iterator[str]:
        for key in ("delta", "clip"):
            if self.epsilon is None and getattr(self, key) != getattr(PrivacyConfig, key):
                yield f"privacy.{key} gives no privacy by itself; add privacy.epsilon"


@dataclass
class AggregationConfig(Keys):
    rule: Literal["mean", "median", "trimmed_mean"] = "mean"
    """How each number is combined over sites. `median` and `trimmed_mean` give every site one vote."""
    trim: Annotated[Number, Field(gt=0, le=0.49)] = 0.2
    """For `trimmed_mean`: the share of the sites left out at each end, rounded down, and at least one."""
    max_norm: Positive | None = None
    """An update whose Euclidean norm over all parameters is larger is scaled down to this."""
    max_share: Annotated[Number, Field(gt=0, le=1)] | None = None
    """The most that one site may weigh in the mean. The rest goes to the others, in proportion."""

    def conflicts(self) -> Iterator[str]:
        if self.max_share is not None and self.rule != "mean":
            yield f"aggregation.max_share is for rule=mean: under rule={self.rule} all sites weigh the same"

    def conflicts_with_masks(self) -> Iterator[str]:
        hidden = "reads each site's update, which secure aggregation hides"
        if self.rule != "mean":
            yield f"aggregation.rule={self.rule} {hidden}; use aggregation.rule=mean, or {OR_PLAIN}"
        if self.max_norm is not None:
            yield f"aggregation.max_norm {hidden}; leave it unset, or {OR_PLAIN}"


def is_plain(value: Any, key: str = "") -> bool:
    """Whether a library may get this from afar: it names no file, address or code, nor endless layers."""
    if isinstance(value, list):
        return len(value) <= MOST_LAYERS and all(is_plain(item, key) for item in value)
    if isinstance(value, int | float):
        return value <= MOST_LAYERS or not re.search("(depths?|layers|blocks)$", key)
    return value is None or (isinstance(value, str) and bool(re.fullmatch(r"[\w-]{0,40}", value)))


def is_local(source: str) -> bool:
    """Whether a source of weights is a path, be it there or not."""
    if source.startswith(HUB):
        return False
    named = source.endswith(WEIGHT_SUFFIXES) or "/" in source.removeprefix("timm/")
    return named or any(Path(source, name).is_file() for name in ("config.json", "adapter_config.json"))


@dataclass
class ModelConfig(Keys):
    name: str = "small"
    """`small`, `unet`, `osnet`, a timm name, a Hugging Face repository, a model's folder, or a plug-in."""
    pretrained: Annotated[bool | str, must_be("true, false, a name, a folder or a file")] = False
    """`true`, a timm name or `hf-hub:owner/name` downloads from huggingface.co; or a path, as of a bundle."""
    _target_: str | None = None
    """The import path of your own network."""
    args: dict[str, Any] = field(default_factory=dict)
    """The network's own arguments, such as the small net's `widths`, one a stage."""
    tune: Literal["full", "lora", "head"] = "full"
    """What learns and travels: every weight, low-rank adapters and the head, or the head alone."""
    lora_rank: Annotated[Count, Field(le=256)] = 8
    """The adapters' rank."""
    lora_layers: list[str] = field(default_factory=list)
    """How the names of the adapted layers end, such as `[q_proj,fc1]`. Empty: attention's projections."""
    lora_train_a: bool = False
    """Train both factors of BA, and not B alone. The sites' average is then no longer exact."""
    decoder: Decoder | None = None
    """For masks: a decoder of segmentation-models-pytorch, on the timm encoder `model.name`."""
    mean: Means | None = None
    """The RGB mean, from 0 to 1, that the network expects. Unset: the weights' own, or else ImageNet's."""
    std: Deviations | None = None
    """Likewise its deviation."""
    architecture: dict[str, Any] | None = None
    """A `transformers` model's config. It is filled in from the model's `config.json`."""
    weights_sha256: Digest | None = None
    """The SHA-256 that the file of weights must have. It is filled in for `lora` and `head`."""
    convert_synced: bool = False  # stored only: methods treat a plug-in's `SyncBatchNorm` as batch norm

    @property
    def holds_weights(self) -> bool:
        """Whether each site loads the frozen weights itself."""
        return self.tune != "full" and self.weights_sha256 is not None

    @property
    def weights_source(self) -> str | None:
        """The name, folder or file of the starting weights."""
        if isinstance(self.pretrained, str):
            return self.pretrained
        return self.name if self.pretrained else None

    @property
    def weights_file(self) -> bool:
        """Whether the starting weights are a file or a folder on this machine."""
        return is_local(self.weights_source) if self.weights_source else False

    def conflicts(self) -> Iterator[str]:
        if self.architecture is not None:
            keys = self.architecture | self.args
            if odd := [key for key, value in keys.items() if not is_plain(value, key)]:
                yield f"model: {odd[0]:.60} must be a number, switch or word ({MOST_LAYERS} layers at most)"
        elif deep := [key for key, n in self.args.items() if isinstance(n, int) and not is_plain(n, key)]:
            yield f"model.args.{deep[0]:.60} must be at most {MOST_LAYERS}"
        if self.decoder and (self.architecture is not None or self.name in OWN_MODELS or self._target_):
            yield "model.decoder needs an encoder of timm's as model.name, such as resnet18 or convnext_tiny"
        if self.pretrained is True and self.name in OWN_MODELS:
            yield f"model.pretrained=true: model={self.name} has no published weights; resnet18 has"
        if self.name in OWN_MODELS and "widths" in self.args:
            # With fewer channels, PyTorch's strided 1 x 1 convolution corrupts memory on AVX2 CPUs.
            widths = self.args["widths"]
            if not (isinstance(widths, list) and widths and all(type(w) is int and w >= 8 for w in widths)):
                yield f"model.args.widths={widths} must be a list of channel counts, each at least 8"
            elif max(widths) > 2048 or len(widths) > 16:
                yield f"model.args.widths={widths!s:.80} is too wide or long: at most 16 stages of 2,048"


@dataclass
class ProbeConfig(Keys):
    enabled: bool = False
    """Add probes on a frozen network to the method. `method=probe` and `fedwin_plus` always have them."""
    model: str = DEFAULT_BACKBONE
    """The frozen network: a timm name, a Hugging Face repository or a model's folder, as for `model.name`."""
    image_size: Annotated[Whole, Field(ge=16, le=2048)] | None = None
    """The side in pixels at which it sees an image. Unset: its weights' own."""
    features: Literal["all", "last"] = "all"
    """Probe several layers under several windows, or make one probe on the last layer."""
    pretrained: str | None = None
    """Its weights, as for `model.pretrained`. Unset: those that `probe.model` names."""
    args: dict[str, Any] = field(default_factory=dict)
    """The network's own arguments."""
    mean: Means | None = None
    """The RGB mean that it expects. Unset: the weights' own, or else ImageNet's."""
    std: Deviations | None = None
    """Likewise its deviation."""
    architecture: dict[str, Any] | None = None
    """A `transformers` model's config. It is filled in from the model's `config.json`."""
    weights_sha256: Digest | None = None
    """The SHA-256 of its weights as one safetensors file. It is filled in."""

    @property
    def backbone(self) -> ModelConfig:
        """The frozen network, as the model's keys would describe it."""
        keys = {key: getattr(self, key) for key in ("args", "mean", "std", "architecture")}
        return ModelConfig(self.model, self.pretrained or False, **keys)

    def conflicts(self) -> Iterator[str]:
        yield from (problem.replace("model", "probe", 1) for problem in self.backbone.conflicts())


@dataclass
class WindowConfig:
    enabled: bool = True
    """Use WIN's windows in training."""
    region: Literal["window", "block", "pixel", "mask", "global", "speckle"] = "window"
    """`block` takes cells of a 7 x 7 grid, for blank backgrounds. The rest are the paper's ablations."""
    ratio: Annotated[Number, Field(ge=0.05, le=1)] = 0.7
    """The least share of the map in the region."""
    alpha: Positive = 0.1
    """The mixing weight is drawn from Beta(alpha, alpha)."""
    mix: bool = True
    """Mix the region's moments with the whole map's."""
    moments: Literal["both", "mean", "variance"] = "both"
    """Which moments are perturbed."""
    noise: Share = 0.1
    """The strength of `region=speckle`."""


@dataclass
class ConditioningConfig:
    standardise: bool = True
    """Use DCN's auto-encoder for the mean and variance."""
    rescale: bool = True
    """Use DCN's auto-encoder for the scale and shift."""
    scale_free: bool = True
    """Measure statistics relative to the bank's; `false` is the paper's raw form."""
    start_weight: Annotated[Number, Field(ge=0.001, le=0.999)] = 0.5
    """The w that layers start from, before the episodes fit it."""
    bank_noise: Annotated[Number, Field(ge=0, le=5)] = 0.0
    """Widen the bank in local training too, by this multiple of the episodes' `fixed` shift."""
    regression: NonNegative = 0.01
    """The weight of DCN's two regression losses."""


@dataclass
class EpisodesConfig:
    every: Natural = 5
    """Rounds between meta-episodes; 0 for none."""
    steps: Amount = 30
    """Episodes each time."""
    images: Amount = 32
    """Images' moments drawn for each episode."""
    lr: Positive = 0.001
    """Adam's rate."""
    widen: Annotated[Number, Field(ge=0, le=5)] = 1.0
    """The strength of the random shift; 0 for plain episodes."""
    shift: Literal["fixed", "spread"] = "fixed"
    """That shift's size: fixed, or in proportion to each channel's spread."""


@dataclass
class GateConfig:
    open: Share = 0.5
    """How far the server opens, over two rounds, the layers inserted into a network without batch norm."""
    speed: Annotated[Number, Field(ge=0, le=1000)] = 30.0
    """Their gates then learn at this multiple of `train.autoencoder_lr`; 0 holds them there."""


@dataclass
class MethodConfig(Keys):
    """Its defaults are the plain values from which each file of the group `method` starts."""

    name: str = "fedwin"
    """Which code runs: set by `method=`, or an installed plug-in. Alone, it also chooses its preset."""
    objective: Literal["win", "win_win"] = "win_win"
    """`win_win` adds the consistency loss between FedWIN's views. Also `objective=`."""
    consistency: NonNegative = 1.0
    """That loss's weight."""
    consistency_on: Literal["logits", "features"] = "logits"
    """The symmetric KL of logits, or NT-Xent at 0.5 on what the last linear layer reads."""
    detach_plain: bool = False
    """In `win_win`, no gradient flows through the unmixed pass. In `fedwin` and `dcn`, the earlier name of
    `method.args.detach_site`: the consistency loss leaves the site view alone."""
    keep_last: Natural = 0
    """How many stages of the lowest resolution keep BN. A stage is a size of feature map; without BN, the
    last is half of the blocks, and the one before it a quarter. 3 counts as 2 in a network of three
    stages, and with `fedwin`'s `early_win`."""
    stages: list[Whole] | None = None
    """Or the stages to convert, from 0 at the highest resolution."""
    early_win: bool = True
    """In `fedwin`, the stages before the last three get WIN alone, and no DSBN or DCN."""
    bank: Literal["pooled", "per_site"] = "pooled"
    """`per_site` discloses each site's statistics, and needs its consent. Also `bank=`."""
    window: WindowConfig = field(default_factory=WindowConfig)
    dcn: ConditioningConfig = field(default_factory=ConditioningConfig)
    episodes: EpisodesConfig = field(default_factory=EpisodesConfig)
    _target_: str | None = None
    """The import path of your own method."""
    args: dict[str, Any] = field(default_factory=dict)
    """The method's own arguments."""
    gate: GateConfig = field(default_factory=GateConfig)
    affine: bool = True
    """In `win`, `win_win` and `instance_norm`, the layers learn a scale and a shift."""

    def conflicts(self) -> Iterator[str]:
        if self.consistency_on == "features" and self.detach_plain:
            yield "method.detach_plain is for logits, so it needs method.consistency_on=logits"

    def changed_keys(self) -> dict[str, Any]:
        """The dotted keys that are not at their plain values."""
        plain = flatten(asdict(MethodConfig()), "method.")
        return {
            key: value for key, value in flatten(asdict(self), "method.").items() if value != plain.get(key)
        }


@functools.cache
def _fedwin_preset() -> dict[str, Any]:
    return read_yaml(Path(__file__).parent / "method" / "fedwin.yaml")


@dataclass
class TrainConfig:
    epochs: Amount = 1
    """Passes over a site's images in a round."""
    batch_size: Count = 16
    """The largest batch. An epoch is cut into batches of near-equal size, so every image trains."""
    optimizer: Literal["muon", "sgd", "adamw"] = "muon"
    """`muon` is Muon for convolutions and SGD for the rest. Each starts afresh in every round."""
    lr: Positive = 0.05
    """The learning rate. Muon takes 0.6 times it."""
    backbone_lr: Positive | None = None
    """With `model.tune=full`, the rate of all but the head and a method's own layers. Unset: `train.lr`."""
    momentum: Annotated[Number, Field(ge=0, le=0.999)] = 0.9
    """For AdamW, its first beta."""
    nesterov: bool = True
    """SGD's and Muon's kind of momentum."""
    beta2: Annotated[Number, Field(ge=0, le=0.99999)] = 0.999
    """AdamW's second beta."""
    weight_decay: NonNegative = 0.0005
    """Muon takes 100 times it, decoupled."""
    autoencoder_lr: Positive = 0.001
    """Adam's rate for DCN's auto-encoders."""
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    """How the rate falls over the whole run."""
    warmup: Annotated[Number, Field(ge=0, le=0.9)] = 0.0
    """The share of the run over which the rate first rises from 0."""
    milestones: list[Share] = field(default_factory=lambda: [0.8])
    """With `schedule=step`, the shares of the run at which the rate falls."""
    decay: Share = 0.1
    """The factor by which it then falls."""
    clip: NonNegative = 5.0
    """The largest gradient norm; 0 for no limit."""
    balance: bool = True
    """Add the site's log class prior to the logits in the loss; for masks, add the soft Dice loss."""
    precision: Literal["auto", "float32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on a GPU of compute capability 8.0, else float32. Scoring is always float32. On a GPU,
    the probes' features of a run are computed in float16, unless this is `float32`."""
    graph: Annotated[bool | Literal["auto"], must_be("auto, true or false")] = "auto"
    """Replay a step as a CUDA graph: `auto` for built-in methods on preset models; `true` for any."""
    summary_images: Annotated[Whole, Field(ge=2)] = 128
    """How many training images calibration and summaries read."""


@dataclass
class DataKeys(Keys):
    """The images, and what is to be learnt from them, which decides how they are read."""

    task: Literal["classification", "multilabel", "segmentation", "ordinal", "regression"] = "classification"
    """For each image one class, several findings, a mask, a grade or a number."""
    data: DataConfig = field(default_factory=DataConfig)

    def __post_init__(self) -> None:
        if not isinstance(self.data, DataConfig):
            return
        if self.task == "segmentation":
            self.data.masks = True
        self.data.label_kind = LABEL_KINDS.get(self.task, "classes")
        if self.task == "ordinal":
            with suppress(ValueError):  # words keep the order that they were given
                self.data.classes = sorted(self.data.classes, key=float)


@dataclass
class TrainingKeys(DataKeys):
    """What hospitals need to know in order to train alike."""

    seed: Natural = 0
    """Decides the first weights, the validation splits and every draw."""
    rounds: Annotated[Count, Field(le=1_000_000)] = 30
    """Rounds of local training and averaging."""
    model: ModelConfig = field(default_factory=ModelConfig)
    method: MethodConfig = field(default_factory=lambda: parse(MethodConfig, _fedwin_preset()))
    train: TrainConfig = field(default_factory=TrainConfig)
    privacy: PrivacyConfig = field(default_factory=PrivacyConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)

    @property
    def has_network(self) -> bool:
        """Whether a network is trained, as it is by every method but `probe`."""
        return self.method.name != "probe" or bool(self.method._target_)

    @property
    def trains_alone(self) -> bool:
        """Whether each site trains a model of its own, so that the run has no common one."""
        return self.method.name == "local" and not self.method._target_

    @property
    def sums_securely(self) -> bool:
        """Whether the run holds secure sums. Sites that train alone send nothing that could be summed."""
        return self.privacy.secure_aggregation and not self.trains_alone

    def conflicts(self) -> Iterator[str]:
        if self.method.name in PROBING_METHODS and not self.probe.enabled:
            yield f"method={self.method.name} needs probe.enabled=true; method=fedwin has no probes"
        if self.probe.enabled and not self.data.suits_probes:
            yield "probes classify 2D images, and serve neither masks nor volumes; use method=fedwin"
        if self.data.bags and self.privacy.epsilon is not None and self.has_network:
            yield "DP-SGD cannot train a network on bags; under privacy.epsilon, use method=probe"
        if self.data.bags and self.method.name in ("adabn", "tent"):
            yield f"method={self.method.name} adapts to all of a site's images at once, and cannot serve bags"
        if self.model.tune == "head" and self.method.name in ("fedbn", "silobn"):
            yield f"method={self.method.name} trains each site's batch norm, which model.tune=head freezes"
        if self.method.name == "tent" and self.task in ("multilabel", "regression"):
            yield f"method=tent lowers the entropy of one class an image, so it cannot serve task={self.task}"
        if self.task == "segmentation":  # which turned `data.masks` on after the data's own check
            yield from self.data.conflicts()
        if self.task == "segmentation" and self.method.consistency_on == "features":
            yield "method.consistency_on=features needs one vector an image, which task=segmentation lacks"
        if self.task != "segmentation" and (self.data.masks or self.data.structures):
            yield f"data.masks and data.structures need task=segmentation, not task={self.task}"
        if self.task == "multilabel" and not self.data.findings:
            yield "task=multilabel needs data.findings=[...], the manifest's column for each finding"
        if self.task in LABEL_KINDS and self.data.positive_class is not None:
            yield f"data.positive_class is for two classes, and task={self.task} has no positive one"
        if self.task != "regression" and self.data.label_range:
            yield f"data.label_range needs task=regression, not task={self.task}"
        if self.task == "regression" and self.privacy.epsilon is not None and not self.data.label_range:
            yield (
                "task=regression takes its scale from the sites' labels, which privacy.epsilon does not pay "
                "for; give their usual range yourself, as in data.label_range=[20,90]"
            )


@dataclass
class RuntimeConfig(Keys):
    name: Literal["local", "ray"] = "local"
    """Set by `runtime=`."""
    address: str | None = None
    """A Ray cluster to join: `auto` or HOST:PORT. Unset, a private one."""
    gpus: Annotated[Number, Field(ge=0.001, le=1)] | None = None
    """The share of a GPU that each of Ray's workers takes. Unset, a whole one if the run uses GPUs."""
    timeout: Annotated[Number, Field(ge=0.001, le=1_000_000)] = 300.0
    """Seconds to wait for Ray and its workers to start."""

    def conflicts(self) -> Iterator[str]:
        if self.name != "ray" and (self.address is not None or self.gpus is not None):
            yield "runtime.address and runtime.gpus need runtime=ray"
        if self.address not in (None, "auto"):
            found = re.fullmatch(r"[^/\s]+:(\d{1,5})", str(self.address))
            if not (found and 0 < int(found[1]) < 65536):
                yield f"runtime.address={self.address} must be auto, or HOST:PORT of the cluster's head"


@dataclass
class RunConfig(TrainingKeys):
    num_clients: Count | None = None
    """Training hospitals. Unset, 7 for synthetic data and otherwise one a site."""
    held_out: list[str] = field(default_factory=list)
    """Sites that take no part and are only scored."""
    pooled: bool = False
    """Train centrally on all the training sites."""
    weighting: Literal["images", "equal"] = "images"
    """A site's share of the average: by its number of training images, or equal, as in a private run."""
    aggregation: AggregationConfig = field(default_factory=AggregationConfig)
    select: Literal["late", "best", "last"] = "late"
    """Keep the best round by validation, of the last quarter (`late`) or of all; or the last."""
    patience: Count | None = None
    """Stop once the training sites' validation score has not improved for so many rounds."""
    sites_per_round: Count | None = None
    """Only so many sites, drawn from the seed, train in each round. Unset, all do."""
    min_images: Count = 10
    """A simulated site sends no summary or metric over fewer images."""
    policies: dict[str, dict[str, Any]] = field(default_factory=dict)
    """A simulated site's policy, as in `policies.north.summaries=false`."""
    min_contributors: Annotated[Whole, Field(ge=2)] = 2
    """The bank is rebuilt only from this many fresh summaries."""
    min_sites: Count = 1
    """With fewer usable replies in a round, the run stops at its last checkpoint."""
    deadline: Positive | None = None
    """Seconds to wait for a round's replies. Unset, a simulation waits for all."""
    device: Device = "auto"
    """`auto` (CUDA where there is one), `cpu`, `mps`, `cuda` (all visible GPUs) or `cuda:N`."""
    threads: Threads = 1
    """Threads of each hospital. It changes the last bits of results, so it is recorded."""
    workers: Annotated[Count | Literal["auto"], must_be("auto or at least 1")] = "auto"
    """Hospitals, or a study's runs, at once: a core each, or one a GPU. It changes no result."""
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    group_by: GroupBy = None
    """Break the report down by this column of the manifest, or by each of a [list]."""
    prevalence: Prevalence | None = None
    """Report predictive values where this share of patients is positive, such as 0.02."""
    example_images: Annotated[Whole, Field(ge=0, le=100)] = 0
    """Show this many of the worst errors at each site in the report, with their paths."""
    evaluate_on: str | None = None
    """Data to run `fedwin.evaluate` on when training ends, into `RUN/evaluation`."""
    track: list[str] = field(default_factory=list)
    """Experiment trackers: `tensorboard`, `mlflow`, or the import path of your own `fedwin.Tracker`."""
    out: str | None = None
    """The folder to write, absent or empty. Unset, a new one under `runs/`."""
    resume: str | None = None
    """A folder to continue from its last checkpoint."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.method_keys: set[str] = set()  # those that the user set for this run, and no stored file did
        self.method_is_default = False  # whether it has probes only because the user named no method

    @property
    def expects_real_images(self) -> bool:
        return not self.data.is_synthetic

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.privacy.secure_aggregation:
            yield from self.aggregation.conflicts_with_masks()
        if self.data.partition and not self.num_clients:
            yield "data.partition needs num_clients=, the number of sites to deal to"
        if self.sites_per_round and self.sites_per_round < (self.min_sites or 1):
            yield f"min_sites={self.min_sites} is more than sites_per_round={self.sites_per_round}"
        if self.runtime.name == "ray" and self.device.startswith("cuda:"):
            yield f"device={self.device}: Ray chooses each worker's GPU; use device=cuda"
        if self.runtime.gpus is not None and self.device in ("cpu", "mps"):
            yield f"runtime.gpus={self.runtime.gpus} would go unused with device={self.device}"
