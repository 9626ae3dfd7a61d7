"""Finding published weights, on the Hugging Face hub or on disk, and the architecture that they fit.

Only JSON and weights are fetched, and pickled weights are read without running their code.
A file that is in the hub's cache is used without a network call.
"""

import functools
import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedwin import plugins
from fedwin.configs import adapters
from fedwin.configs.levels import Levels, per_colour, processor_levels
from fedwin.configs.schema import HUB, OWN_MODELS, WEIGHT_SUFFIXES, ModelConfig, is_local, is_plain
from fedwin.configs.weight_files import check_size, read_weights
from fedwin.errors import UserError, os_errors
from fedwin.files import read_small, read_tensor_file

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_CONFIG, _ADAPTER, _PROCESSORS = "config.json", "adapter_config.json", "processor_config.json"
_OWN_LEVELS = "give model.mean and model.std (for probes, probe.mean and probe.std)"
_OFFLINE = "Without internet, copy the model's folder here and give its path."

_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")
_NOT_ARCHITECTURE = re.compile(r"_.*|architectures|(torch_)?dtype|stage_names|out_(features|indices)")
_NORMED_WHEN_POOLED = re.compile("(chinese_)?clip_vision_model|mlcd(_vision_model)?")
_NORMED_IF_MEAN_POOLED = ("beit", "data2vec-vision")


class Unfetched(UserError):
    """The hub could not be reached, or would not give a file. `cause` says so without the remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause = cause


@dataclass(frozen=True)
class Card:
    """What the weights' own config says. `timm` or `transformers` describes the architecture, if known."""

    timm: str | None = None
    args: dict[str, Any] = field(default_factory=dict)  # timm's
    transformers: dict[str, Any] | None = None
    size: Any = None  # a side, or a tuple for a network that is built for oblong images
    levels: Levels = field(default_factory=Levels)
    tag: Any = None  # timm's name for how the weights were trained

    @property
    def mean(self) -> Any:
        return per_colour(self.levels.mean)

    @property
    def std(self) -> Any:
        return per_colour(self.levels.std)

    def architecture(self) -> dict[str, Any]:
        """Return `model.architecture`. Only a network that needs `blue_first` or `read_pooled` has them."""
        config = self.transformers or {}
        keys = {key: value for key, value in config.items() if not _NOT_ARCHITECTURE.fullmatch(key)}
        kind = str(config["model_type"])
        mean_pooled = kind in _NORMED_IF_MEAN_POOLED and config.get("use_mean_pooling", True)
        if mean_pooled or _NORMED_WHEN_POOLED.fullmatch(kind):
            keys["read_pooled"] = True
        if self.levels.blue_first:
            keys["blue_first"] = True
        return {key: value for key, value in keys.items() if is_plain(value)}


class Published:
    """Weights by `source`: a timm name, `hf-hub:owner/name`, a folder, or a file.

    A LoRA adapter stands for its base with the adapter merged in.
    """

    def __init__(self, source: str, *, download: bool = True) -> None:
        self.source, self.download = source, download
        self.path: Path | None = None
        self.repository: str | None = None
        self.timm: Any = None  # timm's own record of the weights
        if source.startswith((HUB, "timm/")) and not Path(source).exists():
            self.repository = source.removeprefix(HUB)
        elif is_local(source):
            self.path = Path(source).expanduser()
        else:
            self.timm = timm_record(source)
            self.repository = self.timm.hf_hub_id

    def card(self) -> Card:
        """Read the config that comes with the weights. Without one, the card is empty."""
        if self.timm:
            record = self.timm
            return Card(size=record.input_size[-1], levels=Levels(record.mean, record.std), tag=record.tag)
        if self.download and not self._file(_CONFIG, download=False):  # later, only the cache is asked
            for name in (_CONFIG, _ADAPTER, _PROCESSORS):
                self._file(name, download=True)
        base = self._base() if self._adapter() else self
        config = base._json(_CONFIG)
        if "architecture" in config:
            return _timm_card(config, self.source)
        if "model_type" not in config:
            return Card()
        inputs = self._processor() or base._processor()
        levels = processor_levels(inputs, str(config["model_type"]))
        config = _image_half(config)
        size = (inputs.get("do_center_crop") and inputs.get("crop_size")) or inputs.get("size")
        if isinstance(size, dict):
            size = size.get("height") or size.get("shortest_edge")
        return Card(transformers=config, size=size or config.get("image_size"), levels=levels)

    def _processor(self) -> dict[str, Any]:
        """Return the image processor's settings, which `transformers` 5 may nest among a tokenizer's."""
        for download in dict.fromkeys([False, self.download]):
            if isinstance(nested := self._json(_PROCESSORS, download).get("image_processor"), dict):
                return nested
            if settings := self._json("preprocessor_config.json", download):
                return settings
        return {}

    def _adapter(self) -> dict[str, Any]:
        """Return the config of the adapter that this is. It is empty for whole weights."""
        other_file = self.path and not self.path.is_dir() and self.path.name not in _ADAPTER_FILES
        return {} if self.timm or other_file else self._json(_ADAPTER, download=False)

    def _base(self) -> "Published":
        """Return the weights under the adapter: those beside it, or else those that its config names."""
        if self._file(_CONFIG, self.download) and self._find(_WEIGHT_FILES):
            return self
        config = self._adapter()
        named = str(config.get("base_model_name_or_path") or "")
        folder = self.path and (self.path if self.path.is_dir() else self.path.parent).absolute()
        places = [start / named for start in (Path.cwd(), folder, folder.parent)] if folder and named else []
        if found := next((place for place in places if os.path.isfile(place / _CONFIG)), None):  # noqa: PTH113
            base = Published(str(found))
        elif _REPOSITORY.fullmatch(named):
            revision = f"@{config['revision']}" if config.get("revision") else ""
            base = Published(f"{HUB}{named}{revision}", download=self.download)
        else:
            raise UserError(
                f"{self.source} is an adapter, and its base {named!r:.200} is not here. Copy the base's "
                f"{_CONFIG} and weights beside it, or correct base_model_name_or_path in {_ADAPTER}."
            )
        if base._adapter():
            raise UserError(f"{self.source} is an adapter of another adapter. {adapters.MERGE_FIRST}")
        return base

    def files(self) -> list[Path]:
        """Return the files that hold the tensors: one, or the shards in order, and last any adapter's."""
        if self._adapter():
            base = self._base()
            files = (self._find(_WEIGHT_FILES) if base is self else base.files()) + self._find(_ADAPTER_FILES)
            if files[-1].name not in _ADAPTER_FILES:
                raise UserError(f"{self.source} has an {_ADAPTER}, but no {' or '.join(_ADAPTER_FILES)}.")
        else:
            files = self._whole_files()
        check_size(files[0], sum(file.stat().st_size for file in files))
        return files

    def _whole_files(self) -> list[Path]:
        if self.path and self.path.is_file():
            return [self.path]
        if self.path and not self.path.is_dir():
            raise UserError(
                f"There is no file {self.path}, nor a folder of that name. "
                f"A repository on Hugging Face is written {HUB}owner/name."
            )
        if self.timm and not self.repository:
            return [self._outside_the_hub()]
        names = list(_WEIGHT_FILES)
        if self.timm and (own := self.timm.hf_hub_filename):
            names = [own.replace("pytorch_model.bin", "model.safetensors"), own]
        if found := self._find(names):
            return found
        if not self.timm and self._json(_ADAPTER):  # the hub's, which was not in the cache
            return self.files()
        if self.path:
            others = [one for one in self.path.iterdir() if one.suffix in WEIGHT_SUFFIXES and one.is_file()]
            if len(others) == 1:
                return others
        where = "has" if self.path or self.download else "is not downloaded: the Hugging Face cache has"
        raise UserError(f"{self.source} {where} no {' or '.join(names)}.")

    def _find(self, names: Sequence[str]) -> list[Path]:
        """Return the first of these files that there is, or its shards."""
        for download in dict.fromkeys([False, self.download]):
            if download and not self.path:  # not logged, as settings are composed before any log is shown
                print(
                    f"Fetching the weights of {self.repository} from huggingface.co, once.", file=sys.stderr
                )
            for name in names:
                if file := self._file(name, download):
                    return [file]
                if shards := self._json(f"{name}.index.json", download).get("weight_map"):
                    found = [self._file(Path(shard).name, download) for shard in sorted({*shards.values()})]
                    if all(found):
                        return [file for file in found if file]
        return []

    def sha256(self) -> str:
        """Return the digest of the files end to end. An adapter's covers its scaling too."""
        digest = _sha256(tuple((file, file.stat().st_size, file.stat().st_mtime_ns) for file in self.files()))
        if config := self._adapter():
            settings = json.dumps(adapters.merge_settings(config, self.source), sort_keys=True)
            return hashlib.sha256((digest + settings).encode()).hexdigest()
        return digest

    def tensors(self) -> dict[str, "Tensor"]:
        files = self.files()
        if not (config := self._adapter()):
            return _joined(files)
        settings = adapters.merge_settings(config, self.source)
        base, adapter = _joined(files[:-1]), read_weights(files[-1])
        described = self._base()._json(_CONFIG)
        model_type = None if "architecture" in described else _image_half(described).get("model_type")
        try:
            return adapters.merged(base, adapter, settings, model_type)
        except ValueError as error:
            raise UserError(
                f"Cannot merge the adapter {self.source}: {error!s:.200}. {adapters.MERGE_FIRST}"
            ) from error

    def safetensors(self) -> bytes:
        """The weights as one safetensors file: the published one itself, if it is that."""
        if self._is_one_safetensors_file():
            with os_errors(f"Cannot read {self.files()[0]}"):
                return read_tensor_file(self.files()[0])
        from safetensors.torch import save

        return save({name: tensor.contiguous().clone() for name, tensor in self.tensors().items()})

    def safetensors_sha256(self) -> str:
        if self._is_one_safetensors_file():
            return self.sha256()
        return hashlib.sha256(self.safetensors()).hexdigest()

    def _is_one_safetensors_file(self) -> bool:
        return [file.suffix for file in self.files()] == [".safetensors"]

    def _json(self, name: str, download: bool | None = None) -> dict[str, Any]:
        if (file := self._file(name, self.download if download is None else download)) is None:
            return {}
        try:
            with os_errors(f"Cannot read {file}"):
                return dict(json.loads(read_small(file)))
        except UserError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(f"{file} is not a JSON object. Copy it again.") from error

    def _file(self, name: str, download: bool) -> Path | None:
        if self.path:
            file = (self.path if self.path.is_dir() else self.path.parent) / name
            return file if file.is_file() else None
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        repository, _, revision = str(self.repository).partition("@")
        try:
            cached = try_to_load_from_cache(repository, name, revision=revision or None)
            if cached is None and download:
                cached = hf_hub_download(repository, name, revision=revision or None)
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the hub's client and its HTTP library raise many kinds
            response = getattr(error.__cause__, "response", None)
            if name != _CONFIG and getattr(response, "status_code", None) == HTTPStatus.NOT_FOUND:
                return None  # a mirror's plain 404 lacks the header by which the client knows a missing file
            cause = str(error).strip().partition("\n")[0]
            raise Unfetched(
                f"Cannot fetch {name} of {repository} from huggingface.co ({cause:.200}).",
                f"Check the name; a gated model needs `hf auth login`. {_OFFLINE}",
            ) from error
        return Path(cached) if isinstance(cached, str) else None

    def _outside_the_hub(self) -> Path:
        """Fetch one of the few weights that timm keeps at their authors' own addresses."""
        from timm.models._hub import check_cached_file, download_cached_file

        if not self.timm.url:
            raise UserError(f"timm has no published weights for {self.source}. Give model.pretrained=FILE.")
        if not (self.download or check_cached_file(self.timm.url)):
            raise UserError(f"{self.source} is not downloaded.")
        with os_errors(f"Cannot fetch {self.timm.url}", _OFFLINE):
            return Path(download_cached_file(self.timm.url))


def timm_record(name: str) -> Any:
    import timm

    try:
        record = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag
        record = None
    if record is None:
        raise UserError(
            f"timm has no weights called {name!r:.80}. Give a name such as resnet18.a1_in1k, "
            f"{HUB}owner/name, a folder, or a .safetensors or .pth file."
        )
    return record


@functools.lru_cache(maxsize=16)
def _sha256(files: tuple[tuple[Path, int, int], ...]) -> str:
    digest = hashlib.sha256()
    for path, *_ in files:
        with os_errors(f"Cannot read {path}"), path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _joined(shards: list[Path]) -> dict[str, "Tensor"]:
    return {name: tensor for file in shards for name, tensor in read_weights(file).items()}


def _image_half(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config of CLIP's or SigLIP's image network, and any other config as it is."""
    if isinstance(config.get("vision_config"), dict):
        return config["vision_config"] | {"model_type": f"{config.get('model_type')}_vision_model"}
    return config


def _timm_card(config: dict[str, Any], source: str) -> Card:
    """Read a config that timm wrote, or that `transformers` wrote for a network of timm's."""
    name, inputs = str(config["architecture"]), config.get("pretrained_cfg") or config
    try:
        args = {"global_pool": config.get("global_pool")} | (config.get("model_args") or {})
        channels, *_, size = inputs.get("input_size") or (3, None)
        mean, std, tag = (inputs.get(key) for key in ("mean", "std", "tag"))
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"The {_CONFIG} of {source} is not as timm writes it. Export it again.") from error
    if (channels := args.pop("in_chans", None) or channels) not in (1, 3):
        raise UserError(f"{source} takes {channels!r:.20} channels. Choose weights for RGB or grey images.")
    args.pop("num_classes", None)  # the head starts afresh
    if not args["global_pool"]:  # and it needs one vector
        del args["global_pool"]
    if "img_size" in args and _in_timm(name) and timm_record(name.partition(".")[0]).fixed_input_size:
        size = args.pop("img_size") or size  # such a network is built for `data.image_size`
        if isinstance(size, list):
            size = size[0] if len(set(size)) == 1 else tuple(size)
    doubt = "" if mean and std else f"has no mean and std in {_CONFIG}, so it gets ImageNet's pixel levels"
    return Card(name, args, None, size, Levels(mean, std, doubt=doubt), tag)


def probe_wording(error: UserError) -> str:
    """Reword a message about the model's keys, as one about the probes'."""
    text = re.sub(r"\bmodel\.(?=(pretrained|args)\b)", "probe.", str(error))
    return text.replace("model.name", "probe.model").replace("data.image_size", "probe.image_size")


def is_plug_in(model: ModelConfig) -> bool:
    return bool(model._target_) or model.name in plugins.installed("model")


def known_source(model: ModelConfig) -> str | None:
    """Return the source of the model's weights. None also if timm lacks it, which the loader will say."""
    return None if model.pretrained is True and not _in_timm(model.name) else model.weights_source or None


def look_up(model: ModelConfig, *, chose_weights: bool) -> Card:
    """Return the card of the model's weights, and fill its architecture into `model`.

    A name that is a folder or a repository becomes the source of the weights, unless the user chose those.
    """
    name = model.name
    if name in OWN_MODELS or is_plug_in(model):
        return Card()
    if name.endswith(WEIGHT_SUFFIXES):
        raise UserError(
            f"model.name={name} is a file of weights, which does not say what network it fits. "
            "Name the network, and give the file as model.pretrained."
        )
    place = _place(name)
    if place and (model.pretrained is True or not chose_weights):
        model.pretrained = place
    source = known_source(model)
    card = Published(source).card() if source else Card()
    if place is None:
        if card.transformers and not Path(str(source)).expanduser().is_file():
            raise UserError(f"{source} is a model of transformers, not of timm. Give it as model.name.")
        bare_weights = source and is_local(source) and not card.timm
        return _checked(Published(name).card() if bare_weights and _in_timm(name) else card, model)
    if not (card.timm or card.transformers):
        card = Published(place).card()
    if card.timm:
        model.name, model.args = card.timm, card.args | model.args
    elif card.transformers:
        model.name = Path(place).name if is_local(place) else place.removeprefix(HUB)
        model.architecture = model.architecture or card.architecture()
    else:
        raise UserError(
            f"model.name={name} has no config.json of timm or transformers. Name the network, and give "
            "its weights as model.pretrained."
        )
    return _checked(card, model)


def _checked(card: Card, model: ModelConfig) -> Card:
    """Return the card, once the user knows of any doubt about levels that they did not give themselves."""
    if model.pretrained and not (model.mean and model.std):
        if card.levels.fault:
            raise UserError(f"{model.weights_source} {card.levels.fault}. To go on, {_OWN_LEVELS}.")
        if card.levels.doubt:
            _warn_once(f"{model.weights_source} {card.levels.doubt}. If that is wrong, {_OWN_LEVELS}.")
    return card


@functools.cache
def _warn_once(text: str) -> None:
    logger.warning(text)  # a study composes the settings of each of its runs


def _place(name: str) -> str | None:
    """The folder or the hub's repository that a name stands for. None for timm's own names."""
    folder = Path(name).expanduser()
    if name.startswith(HUB):
        return name
    if folder.is_dir() and (is_local(name) or not _in_timm(name)):
        return str(folder.absolute())
    if _REPOSITORY.fullmatch(name):
        return HUB + name
    if "/" in name:
        raise UserError(f"model.name={name}: there is no such folder.")
    return None


def _in_timm(name: str) -> bool:
    import timm

    return timm.is_model(name)
