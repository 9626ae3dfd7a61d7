"""Whether a change to the code leaves the weights of short runs as they were.

  python -m benchmarks.same_weights PINNED    before the change, it trains into this new folder
  python -m benchmarks.same_weights PINNED    after it, it trains again and compares

There is a run on synthetic images for each method, task and way of averaging. Use one machine for both.
Differential privacy is left out, since its noise is never repeated.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from fedwin.configs.compose import compose, group_options
from fedwin.configs.schema import PROBING_METHODS, RunConfig
from fedwin.workflows.run import run_simulation

SHORT = (
    "num_clients=3 rounds=2 workers=1 device=cpu data.image_size=32 data.val_fraction=0.4 "
    "data.synthetic.unseen=1 data.synthetic.min_images=30 data.synthetic.max_images=36"
)
NARROW = "model.args.widths=[8,8,12,12]"
RUNS = {name: f"{NARROW} method={name}" for name in group_options("method") if name not in PROBING_METHODS}
RUNS |= {
    "secure": f"{NARROW} privacy.secure_aggregation=true",
    "pooled": f"{NARROW} pooled=true",
    "per_site": f"{NARROW} bank=per_site",
    "median": f"{NARROW} aggregation.rule=median",
    "plug_in": f"{NARROW} method=fedavg method._target_=examples.own_method.QuietLogits",
    "masks": "task=segmentation model.args.widths=[8,8,8]",
    "transformer": "model.name=test_vit",
    "transformer_win": "model.name=test_vit method=win",
    "probes": f"{NARROW} method=fedwin_plus probe.model=test_vit probe.image_size=32",
}


def trained(keys: str, scratch: Path) -> dict[str, torch.Tensor]:
    arguments = [*SHORT.split(), *keys.split(), f"out={scratch / 'run'}"]
    if "probe.model" in keys:
        import timm

        torch.manual_seed(0)
        save_file(timm.create_model("test_vit").state_dict(), scratch / "frozen.safetensors")
        arguments.append(f"probe.pretrained={scratch / 'frozen.safetensors'}")
    folder = run_simulation(compose(RunConfig, arguments), plots=False)
    return load_file(folder.bundle / "weights.safetensors")


def difference(now: dict[str, torch.Tensor], before: dict[str, torch.Tensor]) -> str:
    """What has changed, or "" if nothing has."""
    if {name: each.shape for name, each in now.items()} != {
        name: each.shape for name, each in before.items()
    }:
        return "it has other tensors"
    largest = max((now[name].double() - before[name].double()).abs().max().item() for name in now)
    return f"its weights differ by up to {largest:.2g}" if largest else ""


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pinned", type=Path)
    pinned, changed = parser.parse_args().pinned, False
    pinned.mkdir(parents=True, exist_ok=True)
    for name, keys in RUNS.items():
        with tempfile.TemporaryDirectory() as scratch:
            weights, file = trained(keys, Path(scratch)), pinned / f"{name}.safetensors"
        if file.exists():
            found = difference(weights, load_file(file))
            changed |= bool(found)
            print(f"{name}: {found or 'the same'}")
        else:
            save_file(weights, file)
            print(f"{name}: pinned")
    return int(changed)


if __name__ == "__main__":
    sys.exit(main())
