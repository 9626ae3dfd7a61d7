"""Making a federation's kits, and changing who is in it."""

import dataclasses
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from importlib import resources
from pathlib import Path

from fedwin.clients.policy import POLICY, Policy
from fedwin.configs.command_schema import ProvisionConfig
from fedwin.errors import UserError, raise_problems
from fedwin.federation.secure.cohort import AUTHORITY, SITE_KEY
from fedwin.files import read_file, safe_name, write_atomically
from fedwin.runtime.grpc import keys as certificates
from fedwin.runtime.grpc import kits
from fedwin.runtime.grpc.keys import Authority, PrivateKey, PublicKey, describe_kit, write_secret
from fedwin.runtime.grpc.kits import NOTICE, Registration, Registry, ServerKit
from fedwin.runtime.grpc.vouching import certify_sites
from fedwin.words import counted

README = "README.md"


def provision(config: ProvisionConfig) -> list[str]:
    """Do what `config` asks, and return a line for each thing done. Nothing is written after a mistake."""
    if config.new_key:
        folder = Path(config.new_key).expanduser()
        key = _new_key_pair(folder)
        return [
            f"Hand over {folder / kits.PUBLIC_KEY} only. Its fingerprint: {certificates.fingerprint(key)}"
        ]
    root, names = Path(config.out).expanduser(), config.sites or config.add
    if config.sites and root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise UserError(f"out={root} is not empty. Name a new folder, or add a site with add=[NAME].")
    registry = Registry([]) if config.sites else ServerKit.open(root / "server").registry()
    registry = _revoked(registry, config.revoke)
    given = {
        name: certificates.parse_public_key(read_file(Path(path).expanduser()), Path(path))
        for name, path in config.public_keys.items()
    }
    raise_problems("Cannot add these sites", _clashes(registry, names, given))

    done = [f"Revoked {name}." for name in config.revoke]
    authority, signer = Authority.of(root, config.passphrase_file), None
    if config.sites:
        _new_federation(root, signer := authority.create(), str(config.host), config.port)
        done.append(
            f"The CA's key is encrypted with the passphrase in {authority.passphrase_file}. Back that up, "
            "and keep it from the server's operator."
        )
    kit = ServerKit.open(root / "server")
    if config.renew or (config.add and authority.key_file.exists()):
        signer = _signer(authority, kit)
    if signer and config.renew:
        done += _renew_authority(root, kit, signer, config.days)
    if signer and (config.sites or config.renew):
        _certify(kit, signer, config.days)
        done.append(f"Server: {kit.folder}, with a certificate for {counted(config.days, 'day')}.")
    added = []
    for name in names:
        folder = _unused(root / "sites" / safe_name(name))
        added.append(Registration(name, _site_kit(kit, folder, name, given.get(name))))
        done.append(f"{name}: {folder}, key {certificates.fingerprint(added[-1].key)}")
    keys = {one.name: one.key for one in [*(registry.active if config.renew else []), *added]}
    if keys and signer:
        certify_sites(kit, keys, signer, config.days)
    elif keys:
        done.append(
            f"Without {authority.key_file}, no key was signed for secure aggregation. renew=true does that."
        )
    kit.store_registry(Registry(registry.sites + added))
    return done


def _revoked(registry: Registry, names: list[str]) -> Registry:
    if unknown := sorted(set(names) - set(registry.names)):
        raise UserError(f"revoke names {', '.join(unknown)}, but the sites are {', '.join(registry.names)}.")
    return Registry(
        [dataclasses.replace(one, revoked=one.revoked or one.name in names) for one in registry.sites]
    )


def _clashes(registry: Registry, names: list[str], given: dict[str, PublicKey]) -> Iterator[str]:
    taken, keys = {name.casefold() for name in registry.names}, [one.key for one in registry.sites]
    for name in names:
        if name.casefold() in taken:
            yield f"there is a site {name} already; to replace its key, name it in revoke= too"
        if name in given and given[name] in keys:
            yield f"the key of {name} is another site's, or was revoked; make a new one"
        taken.add(name.casefold())
        keys += [given[name]] if name in given else []


def _new_federation(root: Path, authority: PrivateKey, host: str, port: int) -> None:
    write_secret(root / "server" / kits.SERVER_KEY, certificates.private_bytes(certificates.new_key()))
    write_atomically(root / "server" / AUTHORITY, certificates.authority_certificate(authority))
    describe_kit(root / "server", "server", host, port)
    write_atomically(root / "server" / README, _readme("server"))


def _readme(kind: str) -> str:
    return (resources.files("fedwin.reports") / "templates" / f"{kind}_kit.md").read_text(encoding="utf-8")


def _signer(authority: Authority, kit: ServerKit) -> PrivateKey:
    key, path = authority.key(), kit.folder / AUTHORITY
    if certificates.read_certificate(path).public_key() != key.public_key():
        raise UserError(f"{authority.key_file} is not the key of {path}. Restore this federation's own.")
    return key


def _renew_authority(root: Path, kit: ServerKit, key: PrivateKey, days: int) -> list[str]:
    """Only if it would end before the server's new certificate. Its key stays, so what it signed holds."""
    path = kit.folder / AUTHORITY
    old, content = certificates.read_certificate(path), read_file(path)
    if old.not_valid_after_utc > datetime.now(UTC) + timedelta(days=days) + NOTICE:
        return []
    renewed = certificates.authority_certificate(key)
    for copy in [*root.glob(f"sites/*/{AUTHORITY}"), path]:
        if read_file(copy) == content:
            write_atomically(copy, renewed)
    return [
        f"Renewed {path} too. Each site must put it in its kit's folder, and restart its node, before "
        f"{old.not_valid_after_utc:%Y-%m-%d}."
    ]


def _certify(kit: ServerKit, authority: PrivateKey, days: int) -> None:
    key = certificates.read_private_key(kit.folder / kits.SERVER_KEY).public_key()
    certificate = certificates.server_certificate(key, authority, kit.host, days)
    write_atomically(kit.folder / kits.CERTIFICATE, certificate)


def _unused(folder: Path) -> Path:
    """A free name beside `folder`. A replaced site's old kit may hold its state and audit log."""
    number, candidate = 1, folder
    while candidate.exists():
        number += 1
        candidate = folder.with_name(f"{folder.name}.{number}")
    return candidate


def _site_kit(kit: ServerKit, folder: Path, name: str, key: PublicKey | None) -> PublicKey:
    key = key or _new_key_pair(folder)
    describe_kit(folder, "site", kit.host, kit.port, name=name)
    folder.chmod(0o700)
    write_atomically(folder / AUTHORITY, read_file(kit.folder / AUTHORITY))
    write_atomically(folder / POLICY, Policy(require_secure_aggregation=True).to_yaml())
    write_atomically(folder / README, _readme("site"))
    return key


def _new_key_pair(folder: Path) -> PublicKey:
    key = certificates.new_key()
    write_secret(folder / SITE_KEY, certificates.private_bytes(key, ssh=True))
    write_atomically(folder / kits.PUBLIC_KEY, certificates.public_text(key.public_key()) + "\n")
    return key.public_key()
