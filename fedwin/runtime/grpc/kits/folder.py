"""What the server's kit and a site's have in common: `kit.json`, and files that only their owner reads."""

import ipaddress
import os
from pathlib import Path
from typing import Any

from fedwin.errors import UserError, os_errors
from fedwin.files import load_json, make_folder, owner_only, read_file, write_json

FORMAT = 1
DESCRIPTION, AUTHORITY = "kit.json", "ca.crt"
_WHERE = {"server": "KITS/server", "site": "KITS/sites/<name>"}


def describe_kit(folder: Path, kind: str, host: str, port: int, **more: str) -> None:
    write_json(folder / DESCRIPTION, {"format": FORMAT, "kind": kind, "host": host, "port": port, **more})


def read_description(folder: Path, kind: str, **types: type) -> dict[str, Any]:
    path = folder / DESCRIPTION
    values = read_json(path) if path.is_file() else {}
    if values.get("kind") != kind:
        raise UserError(f"{folder} is not a {kind}'s kit. Name {_WHERE[kind]}, which fedwin.provision makes.")
    for key, wanted in {"host": str, "port": int, **types}.items():
        if not isinstance(values.get(key), wanted):
            raise UserError(f"{path} is damaged: it has no {key}.")
    return values


def read_json(path: Path) -> dict[str, Any]:
    return load_json(read_file(path), FORMAT, path)


def read_secret(path: Path) -> bytes:
    content = read_file(path)
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise UserError(f"Other users can read the key {path}. Run: chmod 600 {path}")
    return content


def write_secret(path: Path, content: bytes) -> None:
    """A new file that is its owner's alone from the start."""
    with os_errors(f"Cannot write {path}"):
        make_folder(path.parent)
        with open(path, "xb", opener=owner_only) as file:
            file.write(content)


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
