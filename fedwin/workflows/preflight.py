"""All that a node needs, tried at once: on its own machine, and on the way to its server."""

import tempfile
from collections.abc import Callable

from fedwin.clients.policy import POLICY, read_policy
from fedwin.configs.command_schema import NodeConfig
from fedwin.errors import UserError, os_errors
from fedwin.files import read_file
from fedwin.models.running import pick_device
from fedwin.runtime.grpc.kits import SiteKit
from fedwin.runtime.grpc.preflight import Finding, try_server
from fedwin.workflows.node import check_data, needs_data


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
