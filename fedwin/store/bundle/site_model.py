"""A training hospital's own tensors for the round that its run kept. The file never leaves the hospital."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch

from fedwin.data import match_classes
from fedwin.errors import UserError, os_errors
from fedwin.federation.tensors import Tensors, dump, load
from fedwin.files import read_tensor_file, safe_name

SITE_FORMAT = 1
SITE_MODEL = "site_state.safetensors"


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
    """Load the state in the hospital's folder `place`, if it belongs with the `shared` weights."""
    path = Path(place) / SITE_MODEL if Path(place).is_dir() else Path(place)
    with os_errors(
        f"site_state={place}: cannot read {path}",
        "Give a training hospital's own folder, such as RUN/sites/<name>; a hospital that did not train "
        "needs none.",
    ):
        content = read_tensor_file(path)
    header, own = load(content, SITE_FORMAT, path)
    if isinstance(names := header.get("shared"), list):
        shared = {name: tensor for name, tensor in shared.items() if name in names}
    if header.get("shared_sha256") != _hash(shared):
        raise UserError(
            f"{path} is from another run than the bundle. Give the folder that the hospital used in "
            "this bundle's run, or leave site_state out."
        )
    sites = header.get("sites")
    if not (isinstance(sites, list) and sites and all(isinstance(name, str) for name in sites)):
        raise UserError(f"{path} is damaged: it names no site.")
    domain = 0 if len(sites) == 1 else int(match_classes([site or ""], sites)[0])
    if domain < 0:
        raise UserError(f"{path} holds pooled sites. Choose one with site=NAME, from {', '.join(sites)}.")
    return SiteModel(own, domain, len(sites), _hash(own))


def _hash(named: Tensors) -> str:
    return hashlib.sha256(safetensors.torch.save(named)).hexdigest()
