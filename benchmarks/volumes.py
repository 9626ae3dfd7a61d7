"""How memory follows the patch, and not the number of volumes. Linux only.

    python -m benchmarks.volumes [--shape 512 512 300] [--counts 2 6]

Each line is a fresh process, on synthetic CT of 0.8 x 0.8 x 1 mm at the default spacing. Memory is the peak
that is not page cache, less that after the imports. Reading and scoring hold one whole volume at a time.
"""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.bench import watching_memory
from benchmarks.inputs import write_volume
from fedwin.clients.learner import Learner
from fedwin.clients.sources import load_source
from fedwin.clients.training import train_round
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data import open_site
from fedwin.models.running import batches_of, logits_of

PATCHES = ([48, 48, 16], [96, 96, 16])


def link_site(folder: Path, count: int) -> Path:
    """Each link is read and cached as a volume of its own."""
    for name in ("images", "masks"):
        (folder / "site" / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            if not (link := folder / "site" / name / f"{number}.nii").exists():
                os.symlink(folder / f"{name}.nii", link)  # noqa: PTH211
    return folder / "site"


def measure(stage: str, site: Path, patch: list[int]) -> float:
    import monai  # noqa: F401  (its own memory is no volume's)

    torch.set_num_threads(1)
    keys = [f"data.path={site}", f"data.cache={site.parent / 'cache'}", f"data.volumes.patch={patch}"]
    keys += ["task=segmentation", "data.volumes.channels=[ct]", "data.val_fraction=0", "method=fedavg"]
    keys += ["train.batch_size=2", "train.epochs=1", "model.args.widths=[8,8]"]
    plan = Plan.of(compose(RunConfig, keys), ["0", "1"])
    learner = Learner(plan, 1, torch.device("cpu"))

    def score() -> None:
        volumes, rows = source.images, np.arange(len(source.images))
        batches = batches_of(volumes, rows, learner.device)
        logits_of(learner.model.eval(), batches, lambda logits: learner.task.collect(logits, volumes))

    stages: dict[str, Callable[[], object]] = {
        "read": lambda: None,
        "train": lambda: train_round(learner, [source], {}, 1, 0),
        "score": score,
    }
    with watching_memory(os.getpid()) as samples:
        source = load_source(open_site(plan.data, "site"), plan.data, 0)
        stages[stage]()
    return max(samples) - samples[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", nargs=3, type=int, default=[512, 512, 300])
    parser.add_argument("--counts", nargs="+", type=int, default=[2, 6])
    parser.add_argument("--score", action="store_true", help="also score whole volumes, which is slow")
    options = parser.parse_args()
    lines = [("read", PATCHES[1]), *(("train", patch) for patch in PATCHES)]
    lines += [("score", PATCHES[1])] * options.score
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fedwin.clients.training", "monai"])
    with tempfile.TemporaryDirectory() as name:
        write_volume(Path(name, "images.nii"), Path(name, "masks.nii"), options.shape)
        for count in sorted(options.counts):
            site = link_site(Path(name), count)
            for stage, patch in lines:
                with ProcessPoolExecutor(1, context) as process:
                    peak = process.submit(measure, stage, site, patch).result()
                print(f"{count} volumes, {stage}, patch {patch}: {peak:,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
