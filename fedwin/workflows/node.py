"""Opening a hospital's node, and checking before a run that it could take part."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from fedwin.clients.policy import POLICY, Policy, read_policy
from fedwin.clients.setup import Setup
from fedwin.configs.command_schema import NodeConfig
from fedwin.configs.data_schema import SHARED_KEYS, DataConfig
from fedwin.data import Federation, Preprocessing, Site, open_site, warn_of_data
from fedwin.data.labels import MOST_GRADES
from fedwin.errors import UserError, os_errors
from fedwin.files import read_file
from fedwin.models.running import pick_device
from fedwin.runtime.grpc.kits import SiteKit
from fedwin.runtime.grpc.preflight import Finding, try_server
from fedwin.runtime.grpc.resident import run_node
from fedwin.store.run_folder import hold

logger = logging.getLogger(__name__)


def open_node(config: NodeConfig) -> tuple[SiteKit, Setup, Policy]:
    """Check the kit, the policy, the device and every image. Nothing is sent."""
    kit = SiteKit.open(str(config.kit))
    policy = read_policy(read_file(kit.folder / POLICY))
    pick_device(config.device)
    if needs_data(policy):
        logger.info(check_data(config.data, kit.name))
    return kit, Setup(kit.name, str(kit.folder), config.data, None, config.device, config.threads), policy


def serve_site(config: NodeConfig) -> NoReturn:
    kit, setup, _ = open_node(config)
    with os_errors(f"Cannot write to {kit.folder}, where the node keeps its state and logs"):
        held = hold(kit.folder, f"Another node is running with the kit {kit.folder}. Stop it first.")
    with held:
        run_node(kit, setup, config.address or kit.address, config.proxy, config.heartbeat)


def needs_data(policy: Policy) -> bool:
    return bool({"train", "evaluate"} & set(policy.roles))


def check_data(data: DataConfig, name: str) -> str:
    """Decode every image, and say how many there are."""
    site = _with_numbers(data, name) or open_site(data, name)
    site.awaits_keys = True
    site.images(Preprocessing.of(data))
    if site.synthetic:
        logger.warning("data.path is unset, so this node serves synthetic images.")
    warn_of_data(Federation({name: site}, {}))
    if keys := [key for key in SHARED_KEYS if getattr(data, key) != getattr(DataConfig(), key)]:
        logger.info(f"In a run, the server's settings replace data.{', data.'.join(keys)}.")
    counts = "".join(f"; {label}: {n}" for label, n in site.counts().items())
    return f"{name} has {len(site)} {'synthetic images' if site.synthetic else 'images'}{counts}"


def _with_numbers(data: DataConfig, name: str) -> Site | None:
    """The site as `task=regression` reads it, if its labels call for that. The run will say the task."""
    with suppress(UserError):
        site = open_site(replace(data, label_kind="numbers", skip_bad=False), name)
        labels = set(site.table["label"])
        if not site.synthetic and (len(labels) > MOST_GRADES or any("." in label for label in labels)):
            return site
    return None


def preflight(config: NodeConfig) -> list[Finding]:
    """A kit that cannot be opened is an error, as nothing can be tried without it."""
    kit, labelled = SiteKit.open(str(config.kit)), True

    def folder() -> str:
        with os_errors(f"Cannot write to {kit.folder}"), tempfile.TemporaryFile(dir=kit.folder):
            return f"{kit.folder} is that of {kit.name}, and can be written to"

    def policy() -> str:
        nonlocal labelled
        labelled = needs_data(found := read_policy(read_file(kit.folder / POLICY)))
        return f"its roles are {', '.join(found.roles) or 'none'}"

    findings = [
        _tried("kit", folder),
        _tried("policy", policy),
        _tried("device", lambda: str(pick_device(config.device))),
        *try_server(kit, config.address or kit.address, config.proxy),
    ]
    if not labelled:
        return [*findings, Finding("data", "ok", "these roles need none")]
    return [*findings, _tried("data", lambda: check_data(config.data, kit.name))]


def _tried(step: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(step, "ok", check())
    except UserError as error:
        return Finding(step, "failed", str(error))
