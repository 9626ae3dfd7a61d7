"""How the time and memory of reading grow with the number of images. Linux only.

    python -m benchmarks.reading [COUNT ...]

Each count is measured in a fresh process, on a manifest of five sites whose files are 32 x 32 JPEGs
of noise, so the figures show the reader's own cost and not the disk's. One in a hundred is a copy.
"""

import argparse
import logging
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.bench import watching_memory
from fedwin.configs.data_schema import DataConfig
from fedwin.data import Preprocessing, open_federation, split_site, warn_of_data

SITES, SIDE, BATCH = 5, 32, 256


def make_data(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    with (root / "manifest.csv").open("w") as manifest:
        manifest.write("path,site,label,patient\n")
        for number in range(count):
            patient = number // 100
            site, label = f"site_{patient % SITES}", ("normal", "tumor")[number % 2]
            path = Path(site, f"patient_{patient:05d}", f"patch_{number:07d}.jpg")
            if number % 100 == 0:
                (root / path.parent).mkdir(parents=True)
            if number % 100 != 1:
                picture = Image.fromarray(rng.integers(0, 256, (SIDE, SIDE, 3), np.uint8))
            picture.save(root / path)
            manifest.write(f"{path},{site},{label},{patient:05d}\n")


def measure(root: Path) -> dict[str, float]:
    data = DataConfig(path=str(root), cache=str(root / ".cache"), image_size=SIDE, decode_threads=1)
    preprocessing, results = Preprocessing.of(data), {}
    logging.disable(logging.WARNING)

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        start = time.process_time()
        yield
        results[f"{name}, CPU s"] = time.process_time() - start

    with watching_memory(os.getpid()) as samples:
        with timed("list"):
            federation = open_federation(data, seed=0, num_clients=None, held_out=[])
        with timed("decode into the cache"):
            results["pixels, MB"] = (
                sum(site.images(preprocessing).nbytes for site in federation.train.values()) / 1e6
            )
        with timed("check, find copies and split"):
            warn_of_data(federation)
            for site in federation.train.values():
                split_site(site, val_fraction=0.2, seed=0)
        del federation, site
        with timed("open again, from the cache"):
            federation = open_federation(data, seed=0, num_clients=None, held_out=[])
            arrays = [site.images(preprocessing) for site in federation.train.values()]
        with timed("one shuffled pass"):
            for images in arrays:
                order = np.random.default_rng(0).permutation(len(images))
                for start in range(0, len(order), BATCH):
                    images[order[start : start + BATCH]].max()
    total = sum(value for name, value in results.items() if name.endswith("CPU s"))
    memory = {"peak memory, MB": max(samples), "of it, after imports, MB": max(samples) - samples[0]}
    return results | {"in all, CPU s": total} | memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("counts", nargs="*", type=int, default=[10_000, 100_000])
    counts, columns = parser.parse_args().counts, []
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            make_data(Path(folder), count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                columns.append(process.submit(measure, Path(folder)).result())
    print(f"{'images':<36}" + "".join(f"{count:>10,}" for count in counts) + f"{'ratio':>10}")
    for name, first in columns[0].items():
        figures = [*(column[name] for column in columns), columns[-1][name] / max(first, 1e-9)]
        print(f"{name:<36}" + "".join(f"{figure:>10.2f}" for figure in figures))


if __name__ == "__main__":
    main()
