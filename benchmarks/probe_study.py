"""A study of `method=probe` over all folds and three seeds, against the bare forward pass over its images.

  python -m benchmarks.probe_study DATA_DIR/glaucoma

Each side is a process of its own with all cores, timed from start to exit. The study starts from an empty
cache, and is then repeated into a new folder. The bare pass is `transformers` alone, in batches of 8.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BARE = """
import sys, numpy, torch, PIL.Image, pathlib, transformers
files = [path for path in pathlib.Path(sys.argv[1]).rglob("*") if path.suffix in (".jpg", ".jpeg", ".png")]
model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", local_files_only=True).eval()
with torch.inference_mode():
    for start in range(0, len(files), 8):
        pictures = [PIL.Image.open(f).convert("RGB").resize((224, 224)) for f in files[start : start + 8]]
        model(torch.from_numpy(numpy.stack(pictures)).permute(0, 3, 1, 2) / 255)
"""


def measured(*arguments: str) -> tuple[float, float, float]:
    """A Python process's seconds, its and its workers' CPU seconds, and the largest's peak memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"python {' '.join(arguments):.200} failed.")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as scratch:
        study = ["-m", "fedwin.study", f"data.path={data}", "methods=[probe]", f"data.cache={scratch}/cache"]
        found = {name: measured(*study, f"out={scratch}/{name}") for name in ("study", "repeat")}
    found["bare pass"] = measured("-c", BARE, str(data))
    print(f"{'':<12}{'seconds':>9}{'ratio':>8}{'CPU s':>8}{'peak MB':>9}")
    for name, (seconds, cpu, memory) in found.items():
        print(f"{name:<12}{seconds:>9.1f}{seconds / found['bare pass'][0]:>8.2f}{cpu:>8.0f}{memory:>9.0f}")


if __name__ == "__main__":
    main()
