"""The server's last step: from revealed shares to the masks that did not cancel."""

from collections.abc import Mapping, Sequence

from fedwin.federation.secure.cohort import Cohort, public_key
from fedwin.federation.secure.layout import terms_counted
from fedwin.federation.secure.messages import Breach
from fedwin.federation.secure.ring import Numbers
from fedwin.federation.secure.shamir import combine_shares

Shares = Mapping[str, bytes]  # by the site whose secret it is


def unmask(
    total: Numbers, cohort: Cohort, start: str, seeds: Sequence[Shares], mask_keys: Sequence[Shares]
) -> None:
    """Change the sum of the masked terms into the sum of the terms. Each holder gave one of `seeds`."""
    summed, needed = sorted(seeds[0]), cohort.threshold
    try:
        masks = [
            (cohort.own_mask(combine_shares([held[site] for held in seeds[:needed]]), start), -1)
            for site in summed
        ]
        for lost in mask_keys[0]:
            secret = combine_shares([held[lost] for held in mask_keys[:needed]])
            if public_key(secret) != cohort.offers[lost].mask_key:
                raise ValueError("another key")
            masks += cohort.pair_masks(secret, lost, summed, start)
    except ValueError as error:
        raise Breach("the sites' shares do not fit together") from error
    total.mask(masks)
    if terms_counted(total) != len(summed):
        raise Breach("the masks do not cancel")
