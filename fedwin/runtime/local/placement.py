"""How many workers a machine gets, and on which device each computes."""

import torch

from fedwin.models.running import pick_device


def usable_cores() -> int:
    """The cores that this process may use, under its CPU affinity and its container's quota."""
    import joblib

    return joblib.cpu_count()


def place(device: str, workers: int | str, threads: int, jobs: int) -> list[str]:
    """A device for each worker on this machine. There are never more workers than `jobs`."""
    chosen = pick_device(device)
    if chosen.type == "cuda" and chosen.index is None:
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    else:
        devices = [str(chosen)]
    if workers == "auto":
        workers = usable_cores() // threads if chosen.type == "cpu" else len(devices)
    return [devices[index % len(devices)] for index in range(max(1, min(int(workers), jobs)))]
