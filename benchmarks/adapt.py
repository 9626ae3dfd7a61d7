"""What `fedwin adapt` gains at a held-out site, from a few labelled images a class.

  python -m benchmarks.adapt DATA_DIR                                    method=probe, on five sets
  python -m benchmarks.adapt DATA_DIR --sets wbc --without monocyte      the few images lack a class
  python -m benchmarks.adapt DATA_DIR --sets wbc --sites bccd --method fedwin_plus --updates 60

Each site is held out in turn. Each draw takes so many of its images a class, and leaves two at least. The
old and the adapted model are scored on the images of its other patients. Runs are kept in OUT, and reused.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import fedwin
from fedwin.configs.command_schema import AdaptConfig
from fedwin.configs.data_schema import DataConfig
from fedwin.data import open_federation
from fedwin.tasks.scores import patient_numbers
from fedwin.workflows.adaptation import Fitter, choose
from fedwin.workflows.evaluate import open_labelled

COLUMNS = ["Before", "After", "Gain", "Worst draw", "Old model kept", "Balanced accuracy's gain"]


def bundle_without(site: str, name: str, options: argparse.Namespace) -> Path:
    out = options.out / name / options.method / site
    if not (out / "summary.json").is_file():
        keys = {"data.path": options.data / name, "held_out": [site], "out": out}
        fedwin.run(method=options.method, workers=1, **keys)
    return out / "model"


def draws(site_name: str, name: str, options: argparse.Namespace) -> Iterator[list[float]]:
    """For each draw: the score before and after, whether the old model was kept, and more of that pair."""
    bundle, folder = fedwin.load(bundle_without(site_name, name, options)), options.data / name
    path = folder if (folder / "manifest.csv").is_file() else folder / site_name
    site = open_labelled(AdaptConfig(site=site_name, data=DataConfig(path=str(path))), bundle)
    targets, patients = bundle.task.targets(site), patient_numbers(site.table["patient"])
    for seed in range(options.draws):
        rng = np.random.default_rng(seed)
        by_class = (
            rng.permutation(np.flatnonzero(targets == index))[:-2][: options.images]
            for index, label in enumerate(bundle.classes)
            if label != options.without
        )
        few = np.sort(np.concatenate(list(by_class)))
        rest = np.flatnonzero(~np.isin(patients, patients[few]))
        fitter = Fitter(bundle, site, few, options.updates, seed=0)
        moves = [{}, choose(fitter.trials(), bundle.task.metric, seed=0).changes]
        pairs = zip(moves, fitter.outputs(moves, few, rest), strict=True)
        tables = [fitter.table(changes, outputs, rest) for changes, outputs in pairs]
        found = [
            table.point_values(key)[key]
            for key in (bundle.task.metric, "balanced_accuracy")
            for table in tables
        ]
        if options.without:
            left_out = bundle.classes.index(options.without)
            found += [(table.predicted[table.targets == left_out] == left_out).mean() for table in tables]
        yield [not moves[1], *found]


def row(label: str, found: np.ndarray) -> str:
    kept, before, after, balanced_before, balanced_after, *recalls = found.mean(0)
    cells = [f"{before:.3f}", f"{after:.3f}", f"{after - before:+.3f}"]
    cells += [
        f"{(found[:, 2] - found[:, 1]).min():+.3f}",
        f"{kept:.0%}",
        f"{balanced_after - balanced_before:+.3f}",
    ]
    return f"| {label} | {' | '.join([*cells, *(f'{recall:.3f}' for recall in recalls)])} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--out", type=Path, default=Path("runs/adapt"))
    parser.add_argument("--sets", nargs="+", default=["wbc", "glaucoma", "skin", "pacs", "office"])
    parser.add_argument("--sites", nargs="+", help="hold out only these")
    parser.add_argument("--method", default="probe")
    parser.add_argument("--images", type=int, default=10, help="labelled images a class")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--updates", type=int, default=0, help="of the network's fine-tuning")
    parser.add_argument("--without", help="a class of which no image is drawn")
    options = parser.parse_args()
    header = ["Held out", *COLUMNS, *["Its recall before", "After"] * bool(options.without)]
    print(f"| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for name in options.sets:
        data, found = DataConfig(path=str(options.data / name)), []
        for site in options.sites or open_federation(data, seed=0, num_clients=None, held_out=[]).train:
            found.append(np.array(list(draws(site, name, options)), float))
            print(row(f"{name}: {site}", found[-1]), flush=True)
        print(row(f"**{name}**", np.concatenate(found)), flush=True)


if __name__ == "__main__":
    main()
