"""Writing and reading a bundle's three files, and a training hospital's own tensors, which never leave it."""

import contextlib
import hashlib
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedwin import __version__
from fedwin.configs.plan import Plan
from fedwin.data import Preprocessing, match_classes
from fedwin.errors import UserError, os_errors
from fedwin.federation.tensors import Tensors, dump, load, prefixed, under
from fedwin.files import read_tensor_file, safe_name, write_atomically, write_json
from fedwin.probes.model import input_steps
from fedwin.recipe import Recipe
from fedwin.store.bundle.metadata import (
    FORMAT,
    REMEDY,
    Adaptation,
    BundleMetadata,
    ProbesRecord,
    SiteRecord,
    Training,
    read_description,
)
from fedwin.store.bundle.model_card import model_card
from fedwin.tasks import Decision

DESCRIPTION, WEIGHTS, CARD = "bundle.json", "weights.safetensors", "MODEL_CARD.md"
BANK, PROBES, BACKBONE = "/bank", "/probes", "/backbone"  # no tensor of a model has such a name

SITE_FORMAT = 1
SITE_MODEL = "site_state.safetensors"
MODELS = "models"  # in a hospital's folder: each run's bundle and, once another has followed, its site state


def save_bundle(
    folder: Path,
    plan: Plan,
    weights: Tensors,
    bank: Tensor | None,
    decision: Decision,
    training: Training | None = None,
) -> None:
    """Write a bundle. `weights` are the network's, with any `probe_tensors`."""
    recipe, probed = Recipe.of(plan), bool(under(PROBES, weights))
    content = safetensors.torch.save(weights | ({} if bank is None else {BANK: bank}))
    settings = plan.to_dict()
    used = {
        "transformers": plan.model.architecture or plan.probe.architecture,
        "peft": plan.model.tune == "lora",
        "segmentation-models-pytorch": plan.model.decoder,
    }
    libraries = ["torch", "timm", "flwr", *(name for name, needed in used.items() if needed)]
    description = BundleMetadata(
        format=FORMAT if probed else 1,
        classes=settings.pop("classes"),
        positive_class=recipe.task.positive_class,
        architecture=settings,
        preprocessing=(input_steps(plan) if probed else Preprocessing.of(plan.data)).to_dict(),
        decision=decision,
        weights_sha256=hashlib.sha256(content).hexdigest(),
        settings_sha256="",
        versions={"fedwin": __version__, **{name: version(name) for name in libraries}},
        training=training,
    )
    write_atomically(folder / WEIGHTS, content)
    write_description(folder, description.sealed(), recipe)


def save_adapted(
    folder: Path,
    original: Path,
    description: BundleMetadata,
    plan: Plan,
    changed: Tensors,
    decision: Decision,
    record: Adaptation,
) -> None:
    """Write a copy of the bundle `original` that has the `changed` tensors, if the `record` has changes."""
    content = read_weights(original, description)
    update: dict[str, Any] = {"adaptations": [*description.adaptations, record]}
    if record.changes:
        tensors = safetensors.torch.load(content) | changed
        content = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
        update |= {"weights_sha256": hashlib.sha256(content).hexdigest(), "decision": decision, "refit": None}
        if description.probes and (share := under(PROBES, tensors).get("network_share")) is not None:
            update["probes"] = description.probes.model_copy(update={"network_share": share.item()})
    write_atomically(folder / WEIGHTS, content)
    write_description(folder, description.model_copy(update=update).sealed(), Recipe.of(plan))


def probe_tensors(probes: Tensors, backbone: Tensors) -> Tensors:
    """Name the solved probes, and their frozen network's published tensors, as a bundle holds them."""
    return prefixed(PROBES, probes) | prefixed(BACKBONE, backbone)


def stored_probes(folder: Path) -> Tensors:
    return under(PROBES, read_tensors(folder, read_description(folder / DESCRIPTION))[0])


def write_description(folder: Path, description: BundleMetadata, recipe: Recipe) -> None:
    """Write the card beside the weights, and `bundle.json` last: a folder with that holds a bundle."""
    with safe_open(folder / WEIGHTS, "pt") as stored:
        has_bank = BANK in set(stored.keys())
    write_atomically(folder / CARD, model_card(description, recipe, has_bank))
    write_json(folder / DESCRIPTION, description.model_dump(mode="json"))


def record_run(folder: Path, plan: Plan, summary: dict[str, Any], grouped_by: str | None = None) -> None:
    """Write what a run's summary says into its bundle's description and card."""
    sites = {}
    for name, entry in summary["sites"].items():
        trained, privacy = entry["role"] == "train", entry.get("privacy", {})
        sites[name] = SiteRecord(
            role=entry["role"],
            train_images=entry.get("train_images", 0),
            images=entry["images"],
            score=(entry["unseen_view"] or {}).get("score") if trained else entry["score"],
            site_view_score=entry["score"] if trained else None,
            epsilon=privacy.get("epsilon"),
            unit=privacy.get("unit", "image"),
            rounds_trained=entry.get("rounds_trained"),
        )
    training = Training(
        round=summary["selected_round"],
        last_round=summary.get("last_round"),
        synthetic=summary["synthetic"],
        sites=sites,
        concerns=summary["concerns"],
        grouped_by=grouped_by,
    )
    probes = ProbesRecord(**summary["probes"]) if summary.get("probes") else None
    description, run = read_description(folder / DESCRIPTION), {"training": training, "probes": probes}
    write_description(folder, description.model_copy(update=run), Recipe.of(plan))


def read_weights(folder: Path, description: BundleMetadata) -> bytes:
    path = folder / WEIGHTS
    with os_errors(f"Cannot read {path}", f"{REMEDY}."):
        content = read_tensor_file(path)
    if hashlib.sha256(content).hexdigest() != description.weights_sha256:
        raise UserError(f"{path} is damaged: its hash is not the one in {DESCRIPTION}. {REMEDY}.")
    return content


def read_tensors(folder: Path, description: BundleMetadata) -> tuple[Tensors, Tensor | None]:
    """Read the shared weights with any `probe_tensors`, and the bank if there is one."""
    content = read_weights(folder, description)
    try:
        weights = safetensors.torch.load(content)
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise UserError(f"{folder / WEIGHTS} is damaged: it is not a safetensors file. {REMEDY}.") from error
    return weights, weights.pop(BANK, None)


@dataclass(frozen=True)
class SiteModel:
    tensors: Tensors
    domain: int
    domains: int  # one, unless the sites were pooled
    sha256: str


def dump_site_model(run: str, number: int, sites: list[str], shared: Tensors, own: Tensors) -> bytes:
    """Serialise `own`, tied to the `shared` weights that it was trained with."""
    header = {
        "format": SITE_FORMAT,
        "run": run,
        "round": number,
        "sites": sites,
        "shared_sha256": _hash(shared),
    }
    header["shared"] = sorted(shared)  # a bundle may hold more: the frozen weights that no message carries
    return dump(header, own)


def run_of(content: bytes) -> str | None:
    """Return the run that a stored site model is from, or None if it is damaged."""
    try:
        return safe_name(str(load(content, SITE_FORMAT, SITE_MODEL)[0].get("run")))
    except UserError:
        return None


def load_site_model(place: str | Path, shared: Tensors, site: str | None) -> SiteModel:
    """Load the state in the hospital's folder `place` that belongs with the `shared` weights."""
    path = Path(place) / SITE_MODEL if Path(place).is_dir() else Path(place)
    with os_errors(
        f"site_state={place}: cannot read {path}",
        "Give a training hospital's own folder, such as RUN/sites/<name>; a hospital that did not train "
        "needs none.",
    ):
        content = read_tensor_file(path)
    header, own = load(content, SITE_FORMAT, path)
    if not _belongs(header, shared):
        path, header, own = _earlier_state(path, shared)
    sites = header.get("sites")
    if not (isinstance(sites, list) and sites and all(isinstance(name, str) for name in sites)):
        raise UserError(f"{path} is damaged: it names no site.")
    domain = 0 if len(sites) == 1 else int(match_classes([site or ""], sites)[0])
    if domain < 0:
        raise UserError(f"{path} holds pooled sites. Choose one with site=NAME, from {', '.join(sites)}.")
    return SiteModel(own, domain, len(sites), _hash(own))


def _belongs(header: dict[str, Any], shared: Tensors) -> bool:
    if isinstance(names := header.get("shared"), list):
        shared = {name: tensor for name, tensor in shared.items() if name in names}
    return header.get("shared_sha256") == _hash(shared)


def _earlier_state(latest: Path, shared: Tensors) -> tuple[Path, dict[str, Any], Tensors]:
    """Find the state for these weights among those that a node has put aside, and give it with its path."""
    for path in sorted(latest.parent.glob(f"{MODELS}/*/{SITE_MODEL}")):
        with contextlib.suppress(OSError, UserError):  # another run's may be damaged
            header, own = load(read_tensor_file(path), SITE_FORMAT, path)
            if _belongs(header, shared):
                return path, header, own
    raise UserError(
        f"{latest} is from another run than the bundle, and no usable state under {latest.parent / MODELS} "
        "is from the bundle's. Leave site_state out if the hospital did not train in that run, or if its "
        "method keeps nothing at a site. Otherwise give the folder that the hospital had then."
    )


def _hash(named: Tensors) -> str:
    return hashlib.sha256(safetensors.torch.save(named)).hexdigest()
