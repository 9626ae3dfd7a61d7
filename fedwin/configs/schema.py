"""The typed keys of a training run. `docs/configuration.md` describes each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fedwin.configs.bounds import device_problems, one_of, positive, within
from fedwin.configs.data_schema import DataConfig

TASKS = ("classification", "multilabel", "segmentation")
OWN_MODELS = ("small", "unet")  # any other name is timm's, or a plug-in's
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")


@dataclass
class ModelConfig:
    name: str = "small"
    pretrained: bool | str = False
    _target_: str | None = None
    args: dict[str, Any] = field(default_factory=dict)

    @property
    def weights_source(self) -> str | None:
        """The timm name or the file of the starting weights."""
        if isinstance(self.pretrained, str):
            return self.pretrained
        return self.name if self.pretrained else None

    @property
    def weights_file(self) -> bool:
        source = self.weights_source or ""
        return source.endswith(WEIGHT_SUFFIXES) or "/" in source.removeprefix("timm/")

    def problems(self) -> Iterator[str]:
        if self.pretrained is True and self.name in OWN_MODELS:
            yield f"model.pretrained=true: model={self.name} has no published weights; resnet18 has"
        if self.name in OWN_MODELS and "widths" in self.args:
            # With fewer channels, PyTorch's strided 1 x 1 convolution corrupts memory on AVX2 CPUs.
            widths = self.args["widths"]
            if not (isinstance(widths, list) and widths and all(type(w) is int and w >= 8 for w in widths)):
                yield f"model.args.widths={widths} must be a list of channel counts, each at least 8"


@dataclass
class WindowConfig:
    enabled: bool = True
    region: str = "window"
    ratio: float = 0.7
    alpha: float = 0.1
    mix: bool = True
    moments: str = "both"
    noise: float = 0.1

    def problems(self) -> Iterator[str]:
        yield from one_of(
            "method.window.region", self.region, ("window", "block", "pixel", "mask", "global", "speckle")
        )
        yield from one_of("method.window.moments", self.moments, ("both", "mean", "variance"))
        yield from within("method.window.noise", self.noise, 0, 1)
        yield from within("method.window.ratio", self.ratio, 0.05, 1)
        yield from positive("method.window.alpha", self.alpha)


@dataclass
class ConditioningConfig:
    standardise: bool = True
    rescale: bool = True
    scale_free: bool = True
    start_weight: float = 0.5
    bank_noise: float = 0.0
    regression: float = 0.01

    def problems(self) -> Iterator[str]:
        yield from within("method.dcn.start_weight", self.start_weight, 0.001, 0.999)
        yield from within("method.dcn.bank_noise", self.bank_noise, 0, 5)
        yield from within("method.dcn.regression", self.regression, 0)


@dataclass
class EpisodesConfig:
    every: int = 5
    steps: int = 30
    images: int = 32
    lr: float = 0.001
    widen: float = 1.0

    def problems(self) -> Iterator[str]:
        yield from within("method.episodes.every", self.every, 0)
        yield from within("method.episodes.steps", self.steps, 1)
        yield from within("method.episodes.images", self.images, 1)
        yield from positive("method.episodes.lr", self.lr)
        yield from within("method.episodes.widen", self.widen, 0, 5)


@dataclass
class MethodConfig:
    name: str = "fedwin"
    objective: str = "win_win"
    consistency: float = 1.0
    consistency_on: str = "logits"
    detach_plain: bool = False
    keep_last: int = 0
    stages: list[int] | None = None
    early_win: bool = True
    bank: str = "pooled"
    window: WindowConfig = field(default_factory=WindowConfig)
    dcn: ConditioningConfig = field(default_factory=ConditioningConfig)
    episodes: EpisodesConfig = field(default_factory=EpisodesConfig)
    _target_: str | None = None
    args: dict[str, Any] = field(default_factory=dict)

    def problems(self) -> Iterator[str]:
        yield from one_of("method.objective", self.objective, ("win", "win_win"))
        yield from one_of("method.bank", self.bank, ("pooled", "per_site"))
        yield from within("method.consistency", self.consistency, 0)
        yield from one_of("method.consistency_on", self.consistency_on, ("logits", "features"))
        if self.consistency_on == "features" and self.detach_plain:
            yield "method.detach_plain is for logits, so it needs method.consistency_on=logits"
        yield from within("method.keep_last", self.keep_last, 0)
        for part in (self.window, self.dcn, self.episodes):
            yield from part.problems()


@dataclass
class TrainConfig:
    epochs: int = 1
    batch_size: int = 16
    optimizer: str = "sgd"
    lr: float = 0.05
    momentum: float = 0.9
    nesterov: bool = True
    beta2: float = 0.999
    weight_decay: float = 0.0005
    autoencoder_lr: float = 0.001
    schedule: str = "cosine"
    warmup: float = 0.0
    milestones: list[float] = field(default_factory=lambda: [0.8])
    decay: float = 0.1
    clip: float = 5.0
    balance: bool = True
    precision: str = "auto"
    graph: bool | str = "auto"
    summary_images: int = 128

    def problems(self) -> Iterator[str]:
        yield from within("train.epochs", self.epochs, 1)
        yield from within("train.batch_size", self.batch_size, 1)
        yield from one_of("train.optimizer", self.optimizer, ("sgd", "adamw"))
        yield from positive("train.lr", self.lr)
        yield from within("train.momentum", self.momentum, 0, 0.999)
        yield from within("train.weight_decay", self.weight_decay, 0)
        yield from positive("train.autoencoder_lr", self.autoencoder_lr)
        yield from one_of("train.schedule", self.schedule, ("cosine", "step", "constant"))
        yield from within("train.beta2", self.beta2, 0, 0.99999)
        yield from within("train.warmup", self.warmup, 0, 0.9)
        yield from within("train.decay", self.decay, 0, 1)
        for milestone in self.milestones:
            yield from within("train.milestones", milestone, 0, 1)
        yield from within("train.clip", self.clip, 0)
        yield from one_of("train.precision", self.precision, ("auto", "float32", "bf16", "fp16"))
        if self.graph not in ("auto", True, False):
            yield f"train.graph={self.graph} must be auto, true or false"
        yield from within("train.summary_images", self.summary_images, 2)


@dataclass
class DataKeys:
    """The images, and what is to be learnt from them, which decides how they are read."""

    task: str = "classification"
    data: DataConfig = field(default_factory=DataConfig)

    def __post_init__(self) -> None:
        if self.task == "segmentation" and isinstance(self.data, DataConfig):
            self.data.masks = True

    def problems(self) -> Iterator[str]:
        yield from one_of("task", self.task, TASKS)
        yield from self.data.problems()


@dataclass
class TrainingKeys(DataKeys):
    """What hospitals need to know in order to train alike."""

    seed: int = 0
    rounds: int = 30
    model: ModelConfig = field(default_factory=ModelConfig)
    method: MethodConfig = field(default_factory=MethodConfig)
    train: TrainConfig = field(default_factory=TrainConfig)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from within("seed", self.seed, 0)
        yield from within("rounds", self.rounds, 1)
        if self.method.name == "tent" and self.task == "multilabel":
            yield f"method=tent lowers the entropy of one class an image, so it cannot serve task={self.task}"
        if self.task == "segmentation" and self.method.consistency_on == "features":
            yield "method.consistency_on=features needs one vector an image, which task=segmentation lacks"
        if self.task != "segmentation" and (self.data.masks or self.data.structures):
            yield f"data.masks and data.structures need task=segmentation, not task={self.task}"
        if self.task == "multilabel" and not self.data.findings:
            yield "task=multilabel needs data.findings=[...], the manifest's column for each finding"
        for part in (self.model, self.method, self.train):
            yield from part.problems()


@dataclass
class RuntimeConfig:
    name: str = "local"
    address: str | None = None
    gpus: float | None = None
    timeout: float = 300.0

    def problems(self, device: str = "auto") -> Iterator[str]:
        yield from one_of("runtime.name", self.name, ("local", "ray"))
        yield from within("runtime.gpus", self.gpus, 0.001, 1)
        yield from within("runtime.timeout", self.timeout, 0.001, 1_000_000)
        if self.name != "ray" and (self.address is not None or self.gpus is not None):
            yield "runtime.address and runtime.gpus need runtime=ray"
        if self.address not in (None, "auto"):
            found = re.fullmatch(r"[^/\s]+:(\d{1,5})", str(self.address))
            if not (found and 0 < int(found[1]) < 65536):
                yield f"runtime.address={self.address} must be auto, or HOST:PORT of the cluster's head"
        if self.name == "ray" and device.startswith("cuda:"):
            yield f"device={device}: Ray chooses each worker's GPU; use device=cuda"
        if self.gpus is not None and device in ("cpu", "mps"):
            yield f"runtime.gpus={self.gpus} would go unused with device={device}"


@dataclass
class RunConfig(TrainingKeys):
    num_clients: int | None = None
    held_out: list[str] = field(default_factory=list)
    pooled: bool = False
    weighting: str = "images"
    select: str = "late"
    min_images: int = 10
    policies: dict[str, dict[str, Any]] = field(default_factory=dict)  # {simulated site: {key: value}}
    min_contributors: int = 2
    min_sites: int = 1
    deadline: float | None = None
    device: str = "auto"
    threads: int = 1
    workers: int | str = "auto"
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    group_by: str | None = None
    example_images: int = 0
    evaluate_on: str | None = None
    out: str | None = None
    resume: str | None = None

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from within("num_clients", self.num_clients, 1)
        yield from one_of("weighting", self.weighting, ("images", "equal"))
        yield from one_of("select", self.select, ("late", "best", "last"))
        for key in ("min_images", "min_sites", "threads"):
            yield from within(key, getattr(self, key), 1)
        yield from within("min_contributors", self.min_contributors, 2)
        yield from positive("deadline", self.deadline)
        yield from within("example_images", self.example_images, 0, 100)
        yield from device_problems(self.device)
        if self.workers != "auto" and not (isinstance(self.workers, int) and self.workers >= 1):
            yield f"workers={self.workers} must be auto or at least 1"
        yield from self.runtime.problems(self.device)
