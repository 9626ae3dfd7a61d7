from dataclasses import replace

import numpy as np
import pytest

from fedwin.configs.data_schema import DataConfig, SyntheticConfig
from fedwin.data import (
    Preprocessing,
    default_positive,
    open_federation,
    open_site,
    quick_problems,
)
from fedwin.errors import UserError

SMALL = DataConfig(synthetic=SyntheticConfig(min_images=12, max_images=20))


def opened(data=SMALL, seed=0, num_clients=None, held_out=()):
    return open_federation(data, seed=seed, num_clients=num_clients, held_out=list(held_out))


def test_the_default_hospitals():
    federation = opened(DataConfig())
    assert list(federation.train) == [f"hospital_0{n}" for n in range(1, 8)]
    assert list(federation.unseen) == ["hospital_08", "hospital_09"]
    sites = [*federation.train.values(), *federation.unseen.values()]
    assert all(site.synthetic and 150 <= len(site) <= 300 for site in sites)
    assert all(default_positive(site.classes) == "glaucoma" for site in sites)
    assert len({site.camera for site in sites}) == 9 and quick_problems(federation) == []
    ratios = np.concatenate([site.table["cup_to_disc"].astype(float) for site in sites])
    assert (np.abs(ratios - 0.6) < 0.05).mean() > 0.1


@pytest.mark.parametrize("count", [1, 100])
def test_any_number_of_hospitals(count):
    federation = opened(num_clients=count)
    assert (len(federation.train), len(federation.unseen)) == (count, 2)


def test_a_hospital_depends_only_on_the_synthetic_seed_and_its_name(tmp_path):
    def afresh(number):
        return replace(SMALL, cache=str(tmp_path / str(number)))

    sites = [
        opened(afresh(0)).train["hospital_03"],
        opened(afresh(1), seed=5, num_clients=2).unseen["hospital_03"],
        open_site(afresh(2), "hospital_03"),
        open_site(replace(SMALL, synthetic=replace(SMALL.synthetic, seed=1)), "hospital_03"),
        open_site(SMALL, "St Mary"),
    ]
    for describe in (lambda site: site.images(Preprocessing(24)).tobytes(), lambda site: site.fingerprint()):
        first, *rest = map(describe, sites)
        assert [other == first for other in rest] == [True, True, False, False]


def test_held_out_names_the_unseen_hospitals():
    federation = opened(num_clients=2, held_out=["hospital_01"])
    assert (list(federation.train), list(federation.unseen)) == (
        ["hospital_02", "hospital_03"],
        ["hospital_01"],
    )
    with pytest.raises(UserError, match="held_out names paris, but the sites are hospital_01, "):
        opened(held_out=["paris"])
    with pytest.raises(UserError, match="from 1 to 100"):
        opened(num_clients=101)


def test_labels_masks_and_pictures_agree():
    site, size = open_site(SMALL, "hospital_01"), Preprocessing(128)
    masks = open_site(replace(SMALL, masks=True), "hospital_01").masks(size)
    green = site.images(size)[..., 1]
    ratios = (masks == 2).any(axis=2).sum(axis=1) / (masks > 0).any(axis=2).sum(axis=1)
    stated = site.table["cup_to_disc"].astype(float)
    assert np.abs(ratios - stated).max() < 0.04
    assert ((stated >= 0.6) == (site.table["label"] == "glaucoma")).all()
    background, rim, cup = (np.median(green[masks == part]) for part in range(3))
    assert background < rim < cup


def test_there_are_no_synthetic_findings():
    with pytest.raises(UserError, match=r"data\.path must name the manifest"):
        opened(replace(SMALL, findings=["edema"]))


def test_there_are_no_synthetic_bags():
    with pytest.raises(UserError, match=r"data\.bags=true needs data\.path"):
        opened(replace(SMALL, bags=True))
