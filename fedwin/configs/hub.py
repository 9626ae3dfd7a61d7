"""Finding published weights, on the Hugging Face hub or on disk, and the architecture that they fit.

Only JSON and tensors are ever fetched. A file that is in the hub's cache is used without a network call.
"""

import argparse
import functools
import hashlib
import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any

from fedwin import plugins
from fedwin.configs.schema import HUB, OWN_MODELS, WEIGHT_SUFFIXES, ModelConfig, is_local, is_plain
from fedwin.errors import UserError, os_errors
from fedwin.files import read_small, read_tensor_file

if TYPE_CHECKING:
    from torch import Tensor

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_UNREADABLE = (OSError, EOFError, LookupError, RuntimeError, AttributeError, UnpicklingError)
_OFFLINE = "Without internet, copy the model's folder here and give its path."

_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")
_NOT_ARCHITECTURE = re.compile(r"_.*|architectures|(torch_)?dtype|stage_names|out_(features|indices)")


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
    size: Any = None
    mean: Any = None
    std: Any = None
    tag: Any = None  # timm's name for how the weights were trained


class Published:
    """Weights by `source`: a timm name, `hf-hub:owner/name`, a folder, or a file."""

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
            return Card(size=record.input_size[-1], mean=record.mean, std=record.std, tag=record.tag)
        config = self._json("config.json")
        if "architecture" in config:
            inputs = config.get("pretrained_cfg", config)
            pooling = {"global_pool": config["global_pool"]} if config.get("global_pool") else {}
            args, size = pooling | config.get("model_args", {}), inputs.get("input_size", [None])[-1]
            mean, std, tag = (inputs.get(key) for key in ("mean", "std", "tag"))
            return Card(str(config["architecture"]), args, None, size, mean, std, tag)
        if "model_type" not in config:
            return Card()
        if isinstance(config.get("vision_config"), dict):  # the image half of CLIP or SigLIP
            config = config["vision_config"] | {"model_type": f"{config['model_type']}_vision_model"}
        inputs = self._json("preprocessor_config.json")
        size = (inputs.get("do_center_crop") and inputs.get("crop_size")) or inputs.get("size")
        if isinstance(size, dict):
            size = size.get("height") or size.get("shortest_edge")
        if inputs.get("do_normalize") is False:
            inputs |= {"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}
        size = size or config.get("image_size")
        return Card(None, {}, config, size, inputs.get("image_mean"), inputs.get("image_std"))

    def files(self) -> list[Path]:
        """Return the files that hold the tensors: one, or the shards in order."""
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
        if self.path:
            others = [one for one in self.path.iterdir() if one.suffix in WEIGHT_SUFFIXES and one.is_file()]
            if len(others) == 1:
                return others
        where = "has" if self.path or self.download else "is not downloaded: the Hugging Face cache has"
        raise UserError(f"{self.source} {where} no {' or '.join(names)}.")

    def sha256(self) -> str:
        """Return the digest of the file, or of the shards end to end."""
        return _sha256(tuple((file, file.stat().st_size, file.stat().st_mtime_ns) for file in self.files()))

    def tensors(self) -> dict[str, "Tensor"]:
        return {name: tensor for file in self.files() for name, tensor in _from_file(file).items()}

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


def _from_file(path: Path) -> dict[str, "Tensor"]:
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # training scripts save their arguments
            weights = torch.load(path, map_location="cpu", weights_only=True)
        weights = weights.get("state_dict", weights.get("model", weights))
        return {
            name.removeprefix("module."): tensor
            for name, tensor in weights.items()
            if torch.is_tensor(tensor)
        }
    except (SafetensorError, *_UNREADABLE) as error:
        raise UserError(f"model.pretrained: {path} is not a safetensors file or a state dict.") from error
    except MemoryError as error:
        raise UserError(f"model.pretrained: {path} is too large for this machine's memory.") from error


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
        return Published(name).card() if bare_weights and _in_timm(name) else card
    if not (card.timm or card.transformers):
        card = Published(place).card()
    if card.timm:
        model.name, model.args = card.timm, card.args | model.args
    elif card.transformers:
        model.name = Path(place).name if is_local(place) else place.removeprefix(HUB)
        model.architecture = model.architecture or {
            key: value
            for key, value in card.transformers.items()
            if is_plain(value) and not _NOT_ARCHITECTURE.fullmatch(key)
        }
    else:
        raise UserError(
            f"model.name={name} has no config.json of timm or transformers. Name the network, and give "
            "its weights as model.pretrained."
        )
    return card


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
