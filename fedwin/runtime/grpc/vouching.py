"""The CA's word that a key is a site's, which secure aggregation needs.

The certificates lie in the server's kit, and the server hands them round. A site checks them with the CA's
certificate that it has always had, so its own kit never changes.
"""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

from fedwin.configs.schema import OR_PLAIN
from fedwin.errors import UserError, raise_problems
from fedwin.federation.secure.cohort import AUTHORITY, SITE_KEY, SITE_NAME, SITE_USAGE, certified_key
from fedwin.federation.secure.messages import Breach
from fedwin.files import read_file, read_json, write_json
from fedwin.runtime.grpc import keys as certificates
from fedwin.runtime.grpc.keys import (
    AUTHORITY_DAYS,
    FORMAT,
    Authority,
    PrivateKey,
    PublicKey,
    write_secret,
)
from fedwin.runtime.grpc.kits import ServerKit
from fedwin.store.run_folder import Roster, RunFolder

logger = logging.getLogger(__name__)

CERTIFICATES = "site_certificates.json"
Vouchers = tuple[str, dict[str, str]]  # the CA's certificate, and each site's


def site_certificate(name: str, key: PublicKey, authority: PrivateKey, days: int) -> str:
    builder = (
        certificates.builder_for(x509.Name([x509.NameAttribute(SITE_NAME, name)]), key, authority, days)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([SITE_USAGE]), critical=False)
    )
    return builder.sign(authority, hashes.SHA384()).public_bytes(Encoding.PEM).decode()


def certify_sites(kit: ServerKit, keys: dict[str, PublicKey], authority: PrivateKey, days: int) -> None:
    """Other sites keep the certificates that they have."""
    issued = {name: site_certificate(name, key, authority, days) for name, key in keys.items()}
    write_json(kit.folder / CERTIFICATES, {"format": FORMAT, "sites": _stored(kit) | issued})


def require_kit(folder: str | Path | None) -> ServerKit:
    """The server's kit, without which there is no secure aggregation."""
    if folder is None:
        raise UserError(
            "Real nodes are summed securely, which needs their certificates. Give kit=, the server's from "
            f"fedwin.provision, or {OR_PLAIN}."
        )
    return ServerKit.open(folder)


def with_certificates(roster: Roster, folder: str | Path | None) -> Roster:
    """From the server's kit. A revoked site gets an empty one, and still counts towards the threshold."""
    kit, names, problems = require_kit(folder), roster.clients, []
    keys = {site.name: site.key for site in kit.registry().active if site.name in names}
    authority, stored = read_file(kit.folder / AUTHORITY), _stored(kit)
    stored |= _signed_now(kit, {name: key for name, key in keys.items() if name not in stored})
    for name, key in keys.items():
        try:
            if certified_key(name, str(stored.get(name, "")), authority) != key:
                raise Breach(f"the certificate of {name!r} is for another key")
        except Breach as error:
            problems.append(str(error))
    raise_problems(
        "The server needs the CA's certificate for each site's key. Run fedwin.provision out=KITS renew=true "
        "and use KITS/server anew (the sites' kits stay as they are). A check or a study has no other way. "
        f"For a single run, you may instead {OR_PLAIN}. As it is",
        problems,
    )
    issued = dict.fromkeys(names, "") | {name: stored[name] for name in keys}
    return replace(roster, authority=authority.decode(), certificates=issued)


def stand_in_keys(names: Collection[str]) -> tuple[Vouchers, dict[str, PrivateKey]]:
    """For sites that have no kits: keys, and a CA that is forgotten once it has signed them."""
    authority, keys = certificates.new_key(), {name: certificates.new_key() for name in names}
    issued = {
        name: site_certificate(name, keys[name].public_key(), authority, AUTHORITY_DAYS) for name in names
    }
    return (certificates.authority_certificate(authority).decode(), issued), keys


def certify_simulated(run: RunFolder) -> None:
    """Put in each training site's folder what a kit would hold, and the certificates in the roster."""
    (authority, issued), keys = stand_in_keys((roster := run.roster()).clients)
    for name, key in keys.items():
        for file, content in ((SITE_KEY, certificates.private_bytes(key)), (AUTHORITY, authority.encode())):
            (run.site(name) / file).unlink(missing_ok=True)
            write_secret(run.site(name) / file, content)
    run.store_roster(replace(roster, authority=authority, certificates=issued))


def _signed_now(kit: ServerKit, keys: dict[str, PublicKey]) -> dict[str, str]:
    """Certificates for the first release's kits, which have none, if the CA's key lies open beside them."""
    authority = Authority.of(kit.folder.absolute().parent, None)
    if not (keys and authority.is_open):
        return {}
    logger.warning(
        f"The sites' keys are signed for this run with {authority.key_file}, whose holder can pose as a "
        "site. Run fedwin.provision out=KITS renew=true, and then move that key off the server."
    )
    signer = authority.key()
    return {name: site_certificate(name, key, signer, AUTHORITY_DAYS) for name, key in keys.items()}


def _stored(kit: ServerKit) -> dict[str, str]:
    path = kit.folder / CERTIFICATES
    return dict(read_json(path, FORMAT).get("sites", {})) if path.exists() else {}
