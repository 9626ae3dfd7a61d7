"""Each command and Python function on ten times its input, against itself on the smaller one."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks import inputs
from benchmarks.bags import draw_slides
from benchmarks.bench import Bench, Cost
from benchmarks.predicting import VOLUMES, in_python
from benchmarks.timing import format_row

MOST = 11
SHORT = ("device=cpu", "rounds=2", "data.image_size=32")
Job = Callable[[Bench, int], Cost]  # from the input's scale, 1 or 10


def sites(bench: Bench, scale: int) -> str:
    """Four sites of 250 images, or of 2,500."""
    return f"data.path={inputs.sites(bench, 250 * scale)}"


def training(bench: Bench, scale: int, *more: str) -> list[str]:
    return [sites(bench, scale), f"data.cache={bench.new()}", *SHORT, *more]


def trained(bench: Bench) -> str:
    return f"bundle={inputs.bundle(bench, sites(bench, 1), 'method=fedwin', 'data.image_size=32')}"


def labelled(bench: Bench, images: int) -> list[str]:
    return [trained(bench), f"data.path={inputs.sites(bench, images) / 'a'}", f"data.cache={bench.new()}"]


def python(bench: Bench, function: str, keys: list[str]) -> Cost:
    return bench.python("-c", f"import fedwin; fedwin.{function}(*{keys!r}, out={str(bench.new())!r})")


def simulate(*keys: str) -> Job:
    return lambda bench, scale: bench.command("simulate", *training(bench, scale, "held_out=[d]", *keys))


def hospitals(bench: Bench, scale: int) -> Cost:
    sizes = "data.synthetic.min_images=64", "data.synthetic.max_images=64"
    return bench.command("simulate", f"num_clients={7 * scale}", *sizes, *SHORT, f"data.cache={bench.new()}")


def default_method(bench: Bench, scale: int) -> Cost:
    keys = f"data.path={inputs.sites(bench, 20 * scale, 224)}", "held_out=[d]", f"data.cache={bench.new()}"
    return bench.command("simulate", *keys, *SHORT)


def masks(bench: Bench, scale: int) -> Cost:
    root = inputs.sites(bench, 25 * scale, masks=True)
    return bench.command("simulate", f"data.path={root}", "task=segmentation", "held_out=[d]", *SHORT)


def volumes(bench: Bench, scale: int) -> Cost:
    keys = f"data.path={inputs.volume_sites(bench, 3 * scale)}", "held_out=[d]", f"data.cache={bench.new()}"
    return bench.command("simulate", *keys, *VOLUMES, "device=cpu", "rounds=1")


def bags(bench: Bench, scale: int) -> Cost:
    keys = f"data.path={draw_slides(bench.new(), 10 * scale, 20)}", "data.columns.bag=slide", "held_out=[new]"
    return bench.command("simulate", *keys, "method=fedwin", *SHORT)


def predict(bench: Bench, images: int, *keys: str) -> Cost:
    return bench.command("predict", trained(bench), f"images={inputs.sites(bench, images)}", *keys)


def predict_many(bench: Bench, scale: int) -> Cost:
    return in_python(
        bench, trained(bench).partition("=")[2], inputs.sites(bench, 250 * scale) / "a" / "normal"
    )


def export(bench: Bench, scale: int) -> Cost:
    """The wider network has ten times the parameters."""
    widths = [round(width * scale**0.5) for width in (16, 24, 48, 64)]
    bundle = inputs.bundle(bench, "num_clients=2", f"model.args.widths={widths}")
    return bench.command("export", f"bundle={bundle}")


def provision(bench: Bench, scale: int) -> Cost:
    names = ",".join(f"site_{number}" for number in range(7 * scale))
    return bench.command("provision", f"sites=[{names}]", "host=127.0.0.1", f"passphrase_file={bench.new()}")


STUDY = ("methods=[fedwin]", "seeds=[0]", "rounds=1")
JOBS: dict[str, Job] = {
    "check, 1,000 images": lambda bench, scale: bench.command("check", sites(bench, scale)),
    "simulate, FedWIN, 1,000 images": simulate("method=fedwin"),
    "fedwin.run, the same": lambda bench, scale: python(
        bench, "run", training(bench, scale, "held_out=[d]", "method=fedwin")
    ),
    "simulate, private, 1,000 images": simulate("method=win", "privacy.epsilon=8"),
    "simulate, 7 hospitals": hospitals,
    "simulate, with probes, 80 images": default_method,
    "simulate, masks, 100 images": masks,
    "simulate, 12 volumes": volumes,
    "simulate, 40 bags of 20 pictures": bags,
    "study, 4 folds, 1,000 images": lambda bench, scale: bench.command(
        "study", *training(bench, scale, *STUDY)
    ),
    "fedwin.run_study, the same": lambda bench, scale: python(
        bench, "run_study", training(bench, scale, *STUDY)
    ),
    "predict, 1,000 images": lambda bench, scale: predict(bench, 250 * scale),
    "predict_many, 125 images": predict_many,
    "predict explain=true, 100 images": lambda bench, scale: predict(bench, 25 * scale, "explain=true"),
    "evaluate, 250 images": lambda bench, scale: bench.command("evaluate", *labelled(bench, 250 * scale)),
    "adapt, 20 images": lambda bench, scale: bench.command("adapt", *labelled(bench, 20 * scale)),
    "fedwin.adapt_bundle, the same": lambda bench, scale: python(
        bench, "adapt_bundle", labelled(bench, 20 * scale)
    ),
    "export, the small network": export,
    "provision, 7 sites": provision,
}


def ten_times(bench: Bench) -> Iterator[str]:
    """Inputs are written before a job's clock starts, and images are read into an empty cache."""
    for name, job in JOBS.items():
        yield format_row(f"x 10 / {name}", bench.ratio(partial(job, bench, 10), partial(job, bench, 1)), MOST)
