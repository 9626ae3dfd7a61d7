import random
import secrets
import time

import pytest

from fedwin.federation.secure.masks import combine_shares, create_shares


@pytest.mark.parametrize("secret", [bytes(16), b"\xff" * 16, secrets.token_bytes(32)], ids=len)
def test_any_threshold_of_shares_gives_the_secret_and_no_others_do(secret):
    shares, others = (create_shares(secret, 4, 7) for _ in range(2))
    assert all(combine_shares(random.sample(shares, 4)) == secret for _ in range(10))
    for wrong in (shares[:3], [*shares[:3], others[3]], [*shares[:3], shares[0]]):
        with pytest.raises(ValueError):
            combine_shares(wrong)


def test_a_round_of_a_hundred_sites_takes_under_a_second():
    seeds = [secrets.token_bytes(16) for _ in range(100)]
    held, start = [create_shares(seed, 67, 100)[20:87] for seed in seeds], time.process_time()
    assert list(map(combine_shares, held)) == seeds
    assert time.process_time() - start < 1
