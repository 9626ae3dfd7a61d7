"""Judge a default: every method on five data sets, with each site held out in turn.

  python -m benchmarks.accuracy --data DATA_DIR                      FedWIN against FedAvg, three seeds
  python -m benchmarks.accuracy --methods fedwin fedavg ibn_b --seeds 0
  python -m benchmarks.accuracy --methods fedwin no_episodes --against fedwin
  python -m benchmarks.accuracy --sets wbc glaucoma office --out trial train.lr=0.1
  python -m benchmarks.accuracy --report-only                        on what has finished

Each set is an ordinary study in OUT/<set>, and any key=value goes to all of them. Repeat the command to
resume, or to add methods, seeds or sets. Tune on the development sets only: the held-back ones are
reported apart, and stay a fair test only while no choice depends on them. They are one for the
networks, and not for the probes, whose design all five sets helped to choose.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedwin.analysis.intervals import Draws, difference, estimate, mean_of
from fedwin.analysis.study import Analysis
from fedwin.cli import run_command, show_progress
from fedwin.cli.tables import print_table
from fedwin.configs.command_schema import StudyConfig
from fedwin.configs.resume import compose_study
from fedwin.files import write_atomically
from fedwin.reports.table import Brief, Cell, Difference, Table
from fedwin.workflows.study import Outcome, run_study

DEVELOPMENT = ("wbc", "glaucoma", "office")
HELD_BACK = ("skin", "pacs")
RECIPE_0_1 = "train.optimizer=sgd data.augment.twice=false"  # the defaults of release 0.1.0
VARIANTS = {
    "last_layer": "method=probe probe.features=last",  # the probe that other tools would give
    "no_window": "method.window.enabled=false",
    "no_consistency": "objective=win",
    "no_dsbn": "method=win_win method.keep_last=3",  # and so no DCN: WIN in FedWIN's stages
    "no_standardisation": "method.dcn.standardise=false",
    "no_rescaling": "method.dcn.rescale=false",
    "no_episodes": "method.episodes.every=0",
    "low_start": "method.dcn.start_weight=0.2",  # this pair asks what the episodes make of a poor start
    "low_start_no_episodes": "method.dcn.start_weight=0.2 method.episodes.every=0",
    "one_draw": "data.augment.twice=false",
    "no_muon": "train.optimizer=sgd",
    "fedwin_0_1": f"{RECIPE_0_1} method.early_win=true method.dcn.start_weight=0.2 method.episodes.every=5 "
    "method.episodes.steps=30 method.episodes.lr=0.001 method.episodes.shift=fixed",
    "fedavg_0_1": f"{RECIPE_0_1} method=fedavg",
}


def groups_of(sets: Sequence[str]) -> dict[str, list[str]]:
    """A table's rows: each set, then the means that cover more than one."""
    held_back = [name for name in sets if name in HELD_BACK]
    means = {"development": [name for name in sets if name not in held_back], "held back": held_back}
    rows = {name + " (held back)" * (name in held_back): [name] for name in sets}
    rows |= {f"mean, {label}": names for label, names in means.items() if 1 < len(names) < len(sets)}
    return rows | ({"mean": list(sets)} if len(sets) > 1 else {})


def training_draws(analysis: Analysis, method: str) -> Draws:
    """The mean over folds of the training sites' scores. There is nothing to resample."""
    folds: dict[str, Draws] = {fold: {} for fold in analysis.design.folds}
    for run in analysis.runs:
        if run.job.method == method and run.train_mean is not None:
            folds[run.fold][run.job.seed] = np.array([run.train_mean])
    return mean_of(list(folds.values()))


def accuracy_table(studies: dict[str, Analysis], methods: Sequence[str], against: str) -> Table:
    """Sets count equally. A mean uses the seeds that have finished in all of its sets."""

    def unseen(method: str, sets: list[str]) -> Draws:
        return mean_of([studies[name].draws(method, studies[name].metric) for name in sets])

    rows: list[list[Cell]] = []
    for label, sets in groups_of(list(studies)).items():
        for method in methods:
            own = unseen(method, sets)
            gain = Difference(**vars(estimate(difference(own, unseen(against, sets)))))
            training = estimate(mean_of([training_draws(studies[name], method) for name in sets]))
            margin = "" if method == against else gain
            rows.append([label, method, Brief(**vars(estimate(own))), margin, training, len(own)])
    columns = ["set", "method", "unseen", f"minus {against}", "training", "seeds"]
    note = (
        "AUC for two classes, else balanced accuracy; ± deviation over seeds. Paired 95% intervals cover "
        "patients and seeds; with one seed they leave out the variation of training."
    )
    return Table.of("Mean score over sites", columns, rows, note)


def study_keys(options: argparse.Namespace, name: str) -> list[str]:
    keys = [f"out={options.out / name}", f"compare_to={options.against}"]
    if options.report_only:
        return [*keys, "report_only=true", *options.keys]
    keys += [f"data.path={options.data / name}", f"methods=[{','.join(options.methods)}]"]
    keys += [f"seeds=[{','.join(options.seeds)}]"]
    keys += [f"variants.{method}={VARIANTS[method]}" for method in options.methods if method in VARIANTS]
    return [*keys, *options.keys]


def read_options(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accuracy",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="a folder for each set")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--sets", nargs="+", default=[*DEVELOPMENT, *HELD_BACK])
    parser.add_argument("--methods", nargs="+", default=["fedwin", "fedavg"], help=", ".join(VARIANTS))
    parser.add_argument("--against", default="fedavg", help="the method that margins are taken from")
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    parser.add_argument("--report-only", action="store_true", help="train nothing")
    keys = [argument for argument in arguments if "=" in argument and not argument.startswith("-")]
    options = parser.parse_args([argument for argument in arguments if argument not in keys])
    options.keys, options.methods = keys, list(dict.fromkeys([*options.methods, options.against]))
    if options.report_only:
        options.sets = [
            name for name in options.sets if any((options.out / name).glob("runs/**/summary.json"))
        ]
        if not options.sets:
            parser.error(f"no run in {options.out} has finished")
    elif missing := [name for name in options.sets if not (options.data / name).is_dir()]:
        parser.error(f"{options.data} lacks {', '.join(missing)}: name the folder with --data")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = read_options(sys.argv[1:] if arguments is None else arguments)
    outcomes: list[Outcome] = []

    def study(config: StudyConfig) -> None:
        with show_progress():
            outcomes.append(run_study(config))

    for name in options.sets:
        if status := run_command(StudyConfig, study, __doc__, study_keys(options, name), compose_study):
            return status
    studies = {name: outcome.analysis for name, outcome in zip(options.sets, outcomes, strict=True)}
    methods = list(dict.fromkeys(method for one in studies.values() for method in one.methods))
    table = accuracy_table(studies, methods, options.against)
    write_atomically(options.out / "accuracy.md", table.markdown())
    write_atomically(options.out / "accuracy.csv", table.csv())
    print_table(table)
    print(f"{table.note}\nTable: {options.out / 'accuracy.md'}")
    failures = [failure for outcome in outcomes for failure in outcome.failures]
    for failure in failures:
        print(f"Failed: {failure}", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
