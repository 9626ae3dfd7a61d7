"""The keys of a study, of a real federation's commands, and of the commands that use a bundle."""

import ipaddress
import math
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import Field

from fedwin.configs.data_schema import BitDepth, DataConfig, Frame, Patch, Window
from fedwin.configs.plan import PLUG_IN_KINDS
from fedwin.configs.schema import DataKeys, GroupBy, Prevalence, PrivacyConfig, RunConfig
from fedwin.configs.typed import Count, Device, Keys, Natural, NonNegative, Number, Positive, Threads, Whole
from fedwin.trees import flatten

_HOST_NAME = re.compile(r"(?!-)[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*")


@dataclass
class StudyConfig(RunConfig):
    methods: list[str] = field(default_factory=lambda: ["fedavg", "fedwin"])
    """Options of the group `method`, names of variants, `pooled` or `deepall`."""
    seeds: list[Natural] = field(default_factory=lambda: [0, 1, 2])
    """Each method runs on each fold with each of these."""
    protocol: Literal["leave_one_out", "train_on_one", "fixed"] = "leave_one_out"
    """Hold out each site in turn, train on each alone, or use the given splits."""
    sources: list[str] = field(default_factory=list)
    """With `train_on_one`, only these sites train."""
    splits: dict[str, list[str]] = field(default_factory=dict)
    """With `fixed`, the held-out sites under each split's name."""
    variants: dict[str, str] = field(default_factory=dict)
    """Under a name that `methods` can list, its "key=value ..."."""
    sweep: dict[str, Any] = field(default_factory=dict)
    """`sweep.KEY=[values]` to choose from, by the training sites' validation score."""
    compare_to: str = "fedavg"
    """The reference of paired differences."""
    resamples: Annotated[Whole, Field(ge=100, le=100_000)] = 2000
    """Of the bootstrap."""
    report_only: bool = False
    """Rebuild the tables and the report from the finished runs, and train nothing."""
    kit: str | None = None
    """The server's kit, to run the study at real hospitals' nodes with the defaults of `fedwin serve`."""
    listen: str | None = None
    """With `kit`, the `HOST:PORT` to bind."""
    wait: NonNegative = 86400.0
    """With `kit`, the seconds to wait for a site, at the start or when its connection is lost."""
    grace: NonNegative = 120.0
    """With `kit`, the seconds more for a site that a run could do without."""
    dry_run: bool = False
    """Print the settings that nodes would be sent, and the one hash that approves them all."""

    @property
    def at_nodes(self) -> bool:
        return bool(self.kit or self.dry_run)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.given: dict[str, Any] = {}  # the keys that the user set, from which each run is composed

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        for key in ("methods", "seeds"):
            items = getattr(self, key)
            if not items or len(set(items)) < len(items):
                yield f"{key}={items} must name at least one, and none twice"
        sweep = flatten(self.sweep)
        for key, values in sweep.items():
            if not (isinstance(values, list) and values):
                yield f"sweep.{key}={values} must be a [list] of values"
        if math.prod(len(values) for values in sweep.values() if isinstance(values, list)) > 1000:
            yield "sweep must have at most 1,000 combinations"
        if self.data.partition and (
            self.protocol == "train_on_one" or self.splits or "deepall" in self.methods
        ):
            yield "data.partition holds out one test site, so leave out train_on_one, splits and deepall"
        yield from address_problems("listen", self.listen)
        if self.at_nodes and (self.data.path or self.data.site_keys or self.example_images):
            yield "at nodes, each hospital reads its own images: leave out data.path and example_images"
        if self.at_nodes and self.resamples > StudyConfig.resamples:
            yield f"nodes send {StudyConfig.resamples} resamples, and resamples={self.resamples} is more"
        if self.sources and self.protocol != "train_on_one":
            yield "sources needs protocol=train_on_one"
        if self.splits and self.protocol != "fixed":
            yield "splits needs protocol=fixed"
        if self.held_out and self.protocol == "train_on_one":
            yield "protocol=train_on_one holds out all other sites: choose with sources=, not held_out="
        if self.protocol == "fixed" and not all(self.splits.values() if self.splits else [self.held_out]):
            yield "protocol=fixed needs held_out=[a,b], or splits.<name>=[a,b] for each split"
        if self.splits and self.held_out:
            yield "splits and held_out both name held-out sites; give one"


@dataclass
class ProvisionConfig(Keys):
    out: str = "kits"
    """The folder of all the kits."""
    sites: list[str] = field(default_factory=list)
    """The sites of a new federation."""
    host: str | None = None
    """The name or address by which the sites reach the server."""
    port: Annotated[Whole, Field(ge=1, le=65535)] = 9092
    """The server's one port."""
    days: Annotated[Whole, Field(ge=1, le=3650)] = 825
    """For how long the server's certificate is valid."""
    add: list[str] = field(default_factory=list)
    """Sites to add."""
    revoke: list[str] = field(default_factory=list)
    """Sites whose keys are no longer accepted."""
    public_keys: dict[str, str] = field(default_factory=dict)
    """The `site.pub` of each new site that made its own key: `public_keys.NAME=FILE`."""
    renew: bool = False
    """Renew the server's certificate, and the CA's if that would end first. All keys stay."""
    passphrase_file: str | None = None
    """The file with the passphrase of the CA's key, outside `out`. A random one is made if it is absent.
    Unset, it is `fedwin/ca-passphrase` in `$XDG_DATA_HOME`, or else in `~/.local/share`."""
    new_key: str | None = None
    """At a site: the folder for a key pair of its own."""

    def conflicts(self) -> Iterator[str]:
        changes = bool(self.add or self.revoke or self.renew)
        if [bool(self.sites), changes, bool(self.new_key)].count(True) != 1:
            yield "give one of sites=[...] for new kits; add=, revoke= or renew= to change them; or new_key="
        if self.sites and self.host is None:
            yield "host= is needed: the name or IP address by which the sites reach the server"
        if self.host is not None and not self.sites:
            yield "host= is set when the kits are made, and cannot change"
        if self.host is not None and not _is_host(self.host):
            yield f"host={self.host} must be a host name or an IP address, with the port in port="
        for name in self.sites + self.add:
            if not name.strip() or not name.isprintable() or len(name) > 100:
                yield f"{name!r} cannot be a site's name: use 1 to 100 printable characters"
        for name in self.public_keys.keys() - {*self.sites, *self.add}:
            yield f"public_keys.{name} is for a site that neither sites= nor add= names"


def _is_host(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return bool(_HOST_NAME.fullmatch(text))
    return True


def address_problems(key: str, address: str | None) -> Iterator[str]:
    found = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})", address or "")
    if address is not None and not (found and 0 < int(found[2]) < 65536):
        yield f"{key}={address} must be HOST:PORT"


@dataclass
class ServeConfig(RunConfig):
    privacy: PrivacyConfig = field(default_factory=lambda: PrivacyConfig(secure_aggregation=True))
    min_contributors: Annotated[Whole, Field(ge=2)] = 3
    """The summaries that a new bank needs."""
    min_sites: Count | None = None  # type: ignore[assignment]
    """The usable replies that a round needs. Unset, a majority. A secure sum raises it to two thirds."""
    deadline: Positive | None = 3600.0
    """Seconds for the replies to one request, with their way to the site and back."""
    kit: str | None = None
    """The server's kit: `KITS/server`."""
    listen: str | None = None
    """`HOST:PORT` to bind. Unset, the kit's port on every interface, or on loopback if the kit's host is."""
    start_with: Count | None = None
    """Start once so many training sites are connected, and take the others in later. Unset, it needs all."""
    wait: NonNegative = 86400.0
    """Seconds to wait for the sites that the run needs: those of `start_with` at first, then `min_sites`."""
    grace: NonNegative = 120.0
    """Seconds more for the others: at the start, on resuming and before the final scores."""
    dry_run: bool = False
    """Print the settings that nodes would be sent, and their hash."""
    flower_app: bool = False
    """Only prepare the run, for `flwr run` on a stock federation."""

    @property
    def expects_real_images(self) -> bool:
        """Only the nodes know. If theirs prove synthetic, the run drops probes that nobody asked for."""
        return True

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.kit is None and not (
            self.dry_run or (self.flower_app and (self.data.chosen_sites or self.resume))
        ):
            yield "kit= is needed: the folder `server` that fedwin.provision made"
        yield from address_problems("listen", self.listen)
        for key in ("model", "method", "data.augment.transform"):
            if attrgetter(key)(self)._target_:
                yield (
                    f"{key}._target_ cannot reach a node, which runs only installed code: declare an entry "
                    f"point in the group fedwin.{key.split('.')[-1]}s, and give its name as {key}.name"
                )
        for key in ("pooled", "policies", "example_images", "evaluate_on"):
            if getattr(self, key):
                yield f"{key} is for simulation only"


@dataclass
class NodeConfig(DataKeys):
    kit: str | None = None
    """This site's kit. The node keeps its state and logs there."""
    device: Device = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:N` or `mps`."""
    threads: Threads = 1
    """PyTorch's threads."""
    address: str | None = None
    """`HOST:PORT` in place of the kit's, for a forwarded port. The host must be the certificate's."""
    proxy: str | None = None
    """An HTTP CONNECT proxy: `http://USER:PASSWORD@HOST:PORT`. `https_proxy` is not read."""
    heartbeat: Annotated[Number, Field(ge=10, le=1800)] = 15.0
    """The node counts as lost after twice this many seconds of silence. At least 10."""
    preflight: bool = False
    """Try the kit, the data and the way to the running server, print each result, and end."""
    dry_run: bool = False
    """List what would leave, and send nothing."""
    settings: str | None = None
    """For `dry_run`: the file that `fedwin serve dry_run=true` printed. Unset, the default settings."""

    def conflicts(self) -> Iterator[str]:
        if self.kit is None:
            yield "kit= is needed: this site's folder from fedwin.provision"
        yield from address_problems("address", self.address)
        if self.proxy is not None and not re.fullmatch(r"http://[^/\s]+:\d+/?", self.proxy):
            yield "proxy must be http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT"
        if self.preflight and self.dry_run:
            yield "give preflight=true or dry_run=true, one at a time"
        if self.settings and not self.dry_run:
            yield "settings= goes with dry_run=true; to pin them, set approved_config in policy.yaml"


@dataclass
class BundleKeys(Keys):
    """`model` and `method` take `_target_` and `args`, for a bundle that was trained with a plug-in."""

    bundle: str | None = None
    """The bundle's folder, `RUN/model`, or a zip file of it. It is never written to."""
    model: dict[str, Any] = field(default_factory=dict)
    """`model._target_` and `model.args`, for a bundle of your own network."""
    method: dict[str, Any] = field(default_factory=dict)
    """`method._target_` and `method.args`, for a bundle of your own method."""

    def plug_ins(self, key: str) -> dict[str, Any]:
        return {kind: getattr(self, kind)[key] for kind in PLUG_IN_KINDS if key in getattr(self, kind)}

    def conflicts(self) -> Iterator[str]:
        if not self.bundle:
            yield "bundle= is needed: the folder `model` of a run"
        for kind in PLUG_IN_KINDS:
            for key, value in getattr(self, kind).items():
                if type(value) is not {"_target_": str, "args": dict}.get(key):
                    yield (
                        f"{kind}.{key}={value} cannot be set: the bundle fixes all but "
                        f"{kind}._target_=package.Name and {kind}.args.NAME=VALUE"
                    )


@dataclass
class RunningKeys(BundleKeys):
    site_state: str | None = None
    """A training hospital's own folder, to predict with its own DSBN."""
    site: str | None = None
    """The hospital's name, where a manifest or a pooled `site_state` has several."""
    batch_size: Count = 64
    """Images at a time."""
    device: Device = "auto"
    """As in training."""


@dataclass
class InboxKeys:
    """The keys of `data` that find the images to predict, and their patients."""

    columns: dict[str, str] = field(default_factory=dict)
    """The manifest's heading for `path`, `patient`, `site` or `bag`. Unset, all but `bag` are detected."""
    image_root: str | None = None
    """Where a manifest's paths start. Unset, its own folder."""
    sheet: str | None = None
    """Of an xlsx manifest."""
    encoding: str | None = None
    """Of a text manifest, such as `shift_jis`. Unset, detected."""
    pattern: str | None = None
    """Takes the patient from a file's name: `{patient}_*`."""


@dataclass
class PredictConfig(RunningKeys):
    images: str | None = None
    """An image, a folder of images, or a manifest."""
    out: str = "predictions.csv"
    """The table to write. Its page, and any table of patients, go beside it."""
    explain: bool = False
    """Also write a Grad-CAM picture of each prediction, to a folder beside `out`."""
    window: Window | None = None
    """This site's own `data.window`. Unset, the bundle's."""
    bit_depth: BitDepth | None = None
    """This site's own `data.bit_depth`. Unset, the bundle's."""
    frame: Frame | None = None
    """This site's own `data.frame`. Unset, the bundle's."""
    strict: bool = True
    """Refuse a volume that looks like CT to a model of MRI, and the reverse."""
    data: InboxKeys = field(default_factory=InboxKeys)

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not self.images:
            yield "images= is needed: an image, a folder of images, or a manifest"
        yield from DataConfig(**asdict(self.data)).conflicts()


@dataclass
class EvaluateConfig(RunningKeys):
    out: str = "evaluation"
    """A new or empty folder."""
    measure: Literal["auto", "scores", "corruption", "retrieval"] = "auto"
    """What to measure; `auto` tells corruption and retrieval sets by their files."""
    refit: bool = False
    """Also write the refitted bundle `out/model`."""
    sensitivity: Annotated[Number, Field(ge=0.01, le=1)] | None = None
    """With `refit`, the sensitivity that the threshold must reach. Unset, best balanced accuracy."""
    group_by: GroupBy = None
    """Break the report down by this column of the manifest, or by each of a [list]."""
    prevalence: Prevalence | None = None
    """Report predictive values where this share of patients is positive, such as 0.02."""
    example_images: Annotated[Whole, Field(ge=0, le=100)] = 0
    """Show this many of the worst errors in the report."""
    min_images: Count = 10
    """A finding with fewer readings is not scored."""
    seed: Natural = 0
    """Of the bootstrap and the folds."""
    data: DataConfig = field(default_factory=DataConfig)

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not (self.data.path or self.data.site_keys):
            yield "data.path= is needed: your <class>/<image> folder, or a manifest"
        if self.sensitivity is not None and not self.refit:
            yield "sensitivity= is what a refitted threshold aims for, so it needs refit=true"
        if self.refit and self.site_state:
            yield "refit=true makes a bundle for use without site_state. Leave one of the two out"


@dataclass
class AdaptConfig(BundleKeys):
    out: str = "adapted"
    """A new or empty folder, which becomes the new bundle."""
    site: str | None = None
    """The hospital's name, for the model card, or where a manifest has several."""
    fine_tune: bool = True
    """Try a fine-tuned network too. With `false`, only the probes move, which takes seconds."""
    updates: Count = 60
    """The steps of each fine-tuning, of which there are six."""
    seed: Natural = 0
    """Of the folds, the batches and the bootstrap."""
    device: Device = "auto"
    """As in training."""
    data: DataConfig = field(default_factory=DataConfig)

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not (self.data.path or self.data.site_keys):
            yield "data.path= is needed: your <class>/<image> folder, or a manifest"


@dataclass
class ExportConfig(BundleKeys):
    out: str = "model.onnx"
    """The ONNX file to write."""
    patch: Patch | None = None
    """For volumes, the graph's input as `[x,y,z]`. Unset, the bundle's `data.volumes.patch`."""
