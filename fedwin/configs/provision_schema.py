"""The keys of `fedwin.provision`."""

import ipaddress
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from fedwin.configs.typed import Keys, Whole

_HOST_NAME = re.compile(r"(?!-)[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*")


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
