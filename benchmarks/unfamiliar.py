"""How often a blood-cell model flags cells, blank frames and other pictures as `unfamiliar`.

  python -m benchmarks.unfamiliar DATA_DIR                          trains with cellavision held out
  python -m benchmarks.unfamiliar DATA_DIR --held-out bccd tecom    trains once for each
  python -m benchmarks.unfamiliar DATA_DIR RUN [RUN ...]            measures finished runs on `wbc`

DATA_DIR holds `wbc`, `vessels` (retinal images) and, if you have it, `pacs`.
"""

import argparse
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.data import find_images
from fedwin.store.bundle.predictor import Bundle
from fedwin.store.run_folder import RunFolder
from fedwin.workflows.run import run_simulation

LEVELS = {"black": 0, "grey": 128, "white": 255}
NOISE = (2, 8, 32)  # deviations, in grey levels
FRAMES = 10  # at each deviation


def blank_frames(level: int, deviations: Iterable[int], count: int) -> list[np.ndarray]:
    rng = np.random.default_rng(level)
    frames = (rng.normal(level, deviation, (128, 128, 3)) for deviation in deviations for _ in range(count))
    return [frame.clip(0, 255).round().astype(np.uint8) for frame in frames]


def image_sets(data: Path) -> Iterator[tuple[str, Sequence[object]]]:
    for laboratory in sorted(path for path in (data / "wbc").iterdir() if path.is_dir()):
        yield laboratory.name, list(find_images(laboratory))
    for name, level in LEVELS.items():
        yield f"{name} frame", blank_frames(level, [0], 1)
        yield f"{name} frames with noise", blank_frames(level, NOISE, FRAMES)
    yield "retinal images", list(find_images(data / "vessels"))
    if (data / "pacs" / "photo").is_dir():
        yield "PACS photographs", list(find_images(data / "pacs" / "photo"))


def table(data: Path, runs: Sequence[RunFolder]) -> Iterator[str]:
    """Markdown rows: a column a run, and the share of each set that it flags. Held-out sites are bold."""
    bundles = [Bundle(run.bundle, "cpu") for run in runs]
    if any(bundle.decision.unfamiliar_above is None for bundle in bundles):
        raise SystemExit("Every run needs a bank and a cut-off: train with method=fedwin or dcn.")
    unseen = [run.roster().unseen for run in runs]
    yield _row(["Images", "Count", *(f"Without {', '.join(names) or 'none'}" for names in unseen)])
    yield _row(["---"] * (2 + len(runs)))
    for name, images in image_sets(data):
        shares = (np.mean([bool(one.unfamiliar) for one in b.predict_many(images)]) for b in bundles)
        cells = (
            f"**{x:.1%}**" if name in held else f"{x:.1%}" for x, held in zip(shares, unseen, strict=True)
        )
        yield _row([name, str(len(images)), *cells])
    yield _row(["(cut-off)", "", *(f"{bundle.decision.unfamiliar_above:.3f}" for bundle in bundles)])
    scores = (run.summary()["unseen_mean"] for run in runs)
    yield _row(["(score where held out)", "", *("" if score is None else f"{score:.3f}" for score in scores)])


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("runs", type=Path, nargs="*", metavar="RUN")
    parser.add_argument("--held-out", nargs="+", default=["cellavision"], metavar="SITE")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        runs = [RunFolder(path) for path in options.runs]
        for site in [] if runs else options.held_out:
            keys = [f"data.path={options.data / 'wbc'}", f"held_out=[{site}]", f"out={scratch}/{site}"]
            runs.append(run_simulation(compose(RunConfig, [*keys, f"seed={options.seed}"]), plots=False))
        print("\n".join(table(options.data, runs)))


if __name__ == "__main__":
    main()
