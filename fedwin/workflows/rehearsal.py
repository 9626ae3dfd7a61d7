"""Secure aggregation in a dry run: invented peers, in memory, take the steps with the site."""

import secrets
from collections.abc import Callable

import numpy as np
from flwr.app import Message

from fedwin.clients.folder import SiteFolder
from fedwin.configs.plan import Plan
from fedwin.federation import protocol
from fedwin.federation.protocol import StepReply, decode
from fedwin.federation.secure.cohort import context_of
from fedwin.federation.secure.identity import AUTHORITY, SITE_KEY
from fedwin.federation.secure.messages import Masking, Rules
from fedwin.federation.secure.participant import Participant
from fedwin.federation.secure.ring import Numbers
from fedwin.runtime.grpc.keys import private_bytes
from fedwin.runtime.grpc.vouching import stand_in_keys

Ask = Callable[[str, Masking], Message]


def rehearse(
    ask: Ask, kind: str, header: tuple[str, int, Plan], site: str, sites: int, store: SiteFolder
) -> None:
    """Ask for one sum of `sites` terms, up to the first refusal. `header` is the run, round and plan.

    The site signs with a stand-in key too, as no certificate for its own is at hand.
    """
    (authority, certificates), keys = stand_in_keys([site, *(f"{site}'s peer {n}" for n in range(1, sites))])
    store.write(SITE_KEY, private_bytes(keys.pop(site)))
    store.write(AUTHORITY, authority.encode())
    run, number, plan = header
    shares = {"equal_shares": plan.shares.equal, "max_share": plan.shares.most}
    subject = "probes" if kind == protocol.SUMS else "round"
    rules = Rules.model_validate(
        {"attempt": secrets.token_hex(32), "threshold": sites, "subject": subject, **shares}
    )
    context = context_of(run, number, plan.to_json(), rules)
    peers = [
        Participant.join(context, rules, key, name=name, images=1, summary=True, least=sites)
        for name, key in keys.items()
    ]
    reply = ask(protocol.KEYS, Masking(rules=rules))
    if reply.has_error() or (own := decode(reply.content, StepReply).header.offer) is None:
        return
    offers = [own, *(peer.offer for peer in peers)]
    reply = ask(protocol.SHARES, Masking(rules=rules, offers=offers, certificates=certificates))
    if reply.has_error():
        return
    sealed = {peer.name: peer.share(offers, certificates, authority.encode()) for peer in peers}
    sent = decode(reply.content, StepReply).terms[protocol.SEALED]
    sealed[site] = {name: share.numpy().tobytes() for name, share in sent.items()}
    if ask(
        kind, Masking(rules=rules, sealed={p.name: sealed[p.name][site].hex() for p in peers})
    ).has_error():
        return
    reply = ask(protocol.CONFIRM, Masking(rules=rules, summed=[*sealed]))
    if reply.has_error():
        return
    signatures = {site: decode(reply.content, StepReply).header.signature or ""}
    for peer in peers:
        peer.receive({sender: held[peer.name] for sender, held in sealed.items() if sender != peer.name})
        peer.mask(Numbers.of(np.zeros(0, np.int32), []), "")
        signatures[peer.name] = peer.confirm([*sealed], keys[peer.name])
    ask(protocol.UNMASK, Masking(rules=rules, signatures=signatures))
