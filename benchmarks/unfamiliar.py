"""How often a model's probes flag an unseen site's images, other organs' and photographs as `unfamiliar`.

  python -m benchmarks.unfamiliar DATA_DIR

DATA_DIR holds `glaucoma`, `skin`, `wbc` and `pacs`. Each site of the three medical sets is held out in turn.
Features come from the cache, so each image passes through the frozen network once.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

import fedwin
from fedwin.configs.data_schema import DataConfig
from fedwin.data import Site, open_federation
from fedwin.probes.features import Features
from fedwin.store.bundle.predictor import Bundle, Outputs

MEDICAL = ("glaucoma", "skin", "wbc")


def sites_of(folder: Path) -> dict[str, Site]:
    return open_federation(DataConfig(path=str(folder)), seed=0, num_clients=None, held_out=[]).train


def flagged(bundle: Bundle, sites: Sequence[Site]) -> float:
    """The share of these sites' images that the bundle flags."""
    probed, distances = bundle.probed, []
    for site in sites:
        for _, features in Features(site, bundle.plan, lambda: probed.backbone).chunks(np.arange(len(site))):
            distances.append(probed.probes.distances(probed.readout(features)))
    return float(bundle.unfamiliar(Outputs(np.empty(0), torch.cat(distances).numpy())).mean())


def rows(data: Path, scratch: Path) -> Iterator[tuple[str, list[float]]]:
    """For each fold: the shares at its unseen site, of each other organ, and of photographs."""
    sets = {name: sites_of(data / name) for name in MEDICAL}
    photographs = [sites_of(data / "pacs")["photo"]]
    for name, sites in sets.items():
        for held_out, site in sites.items():
            keys = {"data.path": data / name, "held_out": [held_out], "out": scratch / name / held_out}
            bundle = fedwin.load(fedwin.run(method="probe", workers=1, **keys).bundle)
            organs = [flagged(bundle, [*sets[other].values()]) for other in MEDICAL if other != name]
            shares = [flagged(bundle, [site]), float(np.mean(organs)), flagged(bundle, photographs)]
            yield f"{name}: {held_out}", shares


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    data = parser.parse_args(arguments).data
    with tempfile.TemporaryDirectory() as scratch:
        found = dict(rows(data, Path(scratch)))
    print("| Held out | Its own images | Other organs | Photographs |\n| --- | --- | --- | --- |")
    for label, shares in (found | {"Mean": np.mean([*found.values()], axis=0)}).items():
        print(f"| {label} | {' | '.join(f'{share:.1%}' for share in shares)} |")


if __name__ == "__main__":
    main()
