"""What a site tells of its class names. Folders may be named after patients, so it tells little."""

import secrets
from typing import Any

from fedwin.clients.admission import Refusal
from fedwin.clients.instruction import Instruction
from fedwin.clients.masking import kit_file, site_key
from fedwin.clients.own_data import other_classes
from fedwin.federation.classes import classes_at
from fedwin.federation.protocol import NamingKey
from fedwin.federation.secure.identity import AUTHORITY, certified_key, sign, verify
from fedwin.federation.secure.messages import Breach
from fedwin.federation.secure.names import Namer


def in_place_of_names(ins: Instruction) -> dict[str, Any]:
    """The fields of the report that stand in for the site's names, or none if these may leave.

    They may if the server has named them all, or proves that another site has each. Masks have only numbers.
    """
    site, naming = ins.sources[0].site, ins.request.naming
    if ins.plan.classes or ins.setup.simulated or site.synthetic or site.has_masks:
        return {}
    namer = Namer(_secret(ins), classes_at(site))
    if naming is None:
        signature = sign(site_key(ins), _statement(ins, namer.key)) if _is_signed(ins) else ""
        return {"key": NamingKey(key=namer.key, signature=signature)}
    peers = {name: offered.key for name, offered in naming.keys.items() if name != site.name}
    try:
        for name in peers if _is_signed(ins) else ():
            key = certified_key(name, naming.certificates.get(name, ""), kit_file(ins, AUTHORITY))
            verify(name, key, naming.keys[name].signature, _statement(ins, peers[name]))
    except Breach as error:
        raise Refusal("masking", f"{error}.") from error
    if naming.proofs is None:
        return {"tags": namer.tags(peers)}
    if (proven := namer.proven(peers, naming.proofs)) != namer.names:
        raise other_classes(ins, naming.known or proven)
    return {}


def _secret(ins: Instruction) -> bytes:
    """It is kept, so that a node may restart between two steps."""
    name = f"naming/{ins.request.run}"
    if (secret := ins.store.read(name)) is None:
        ins.store.write(name, secret := secrets.token_bytes(32))
    return secret


def _is_signed(ins: Instruction) -> bool:
    """Only under secure aggregation is every site sure to have a certificate."""
    return ins.plan.privacy.secure_aggregation and not ins.setup.dry_run


def _statement(ins: Instruction, key: str) -> bytes:
    return f"fedwin class names {ins.request.run} {key}".encode()
