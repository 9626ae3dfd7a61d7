"""The sections that pages share: tables, matrices, a method's insides, the settings and the worst errors.

Only the worst errors show patients' images and paths.
"""

import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageColor

from fedwin.analysis.intervals import Draws, Gap, estimate, mean_of, predictive_values
from fedwin.configs.data_schema import place_of
from fedwin.configs.plan import targets_of
from fedwin.data import Site, open_federation
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.volumes.reader import open_volume, scaled
from fedwin.data.volumes.volume import Volume, grey, shown
from fedwin.errors import UserError, os_errors
from fedwin.federation.bank import Bank, is_summed
from fedwin.files import read_small
from fedwin.reports.page import Example, Section
from fedwin.reports.plotting import Panel, data_uri, line_figure
from fedwin.reports.table import P_HEADINGS, Cell, Shaded, Table, p_columns
from fedwin.store.bundle.predictor import Bundle
from fedwin.store.checkpoint import load_checkpoint
from fedwin.store.run_folder import RunFolder
from fedwin.tasks import Segmentation, metrics
from fedwin.tasks.classification import ImageScores
from fedwin.tasks.evidence import Countable
from fedwin.tasks.regression import ValueScores
from fedwin.tasks.scores import ScoreTable
from fedwin.tasks.segmentation import MaskScores

MOST_ROWS = 30  # a larger matrix cannot be read
CONFUSION_NOTE = "Images by true class or finding (rows) and by what the model said (columns)"
RATES = ("sensitivity", "specificity")
NO_PREDICTIVE_VALUES = (
    "Predictive values need a sensitivity and a specificity: findings, or two classes with a known "
    "data.positive_class, and enough images of each."
)
_HISTORY = {"round": int, "site": str, "view": str, "metric": str, "value": float}
_PLACES = ("evaluate_on", "out", "resume")
SYNTHETIC_OVERLAYS = 4  # drawn eyes are no one's, so they are shown unasked
SLICES, SIDE = 4, 224
_GREEN, _YELLOW, _PINK, _BLUE = map(ImageColor.getrgb, ("#00d49a", "#ffe14d", "#ff3d81", "#00c8ff"))
_LEGENDS = {
    "overlay": "Green was found, yellow was missed, and pink was marked wrongly.",
    "slices": "Axial slices, upwards, with the patient's right on the left. The given mask is outlined in "
    "yellow, and the predicted one in blue.",
}
_PRIVATE = "This section shows images and their paths. Share the report only where they may go."

Pixels = Callable[[str], np.ndarray]  # an image's uint8 [H, W, 3], from its `path`


def read_history(folder: RunFolder) -> pd.DataFrame:
    """Return the rows of the run's `metrics.csv` that have a value."""
    path = folder.path / "metrics.csv"
    with os_errors(f"Cannot read {path}"):
        text = io.StringIO(read_small(path, 2**30).decode(errors="backslashreplace"))
    try:
        rows = pd.read_csv(
            text, usecols=[*_HISTORY], dtype=_HISTORY, keep_default_na=False, na_values={"value": ""}
        )
    except ValueError as error:
        raise UserError(f"{path} is damaged: its columns are not {', '.join(_HISTORY)}.") from error
    return rows.dropna()


def curve(histories: Sequence[pd.DataFrame], metric: str, view: str = "") -> pd.Series:
    """Return these runs' values of a metric, indexed by round and site."""
    rows = pd.concat(histories or [pd.DataFrame(columns=[*_HISTORY])])
    return rows[(rows["metric"] == metric) & (rows["view"] == view)].set_index(["round", "site"])["value"]


def gaps_table(metric: str, heading: str, rows: Sequence[tuple[str, str, Gap]]) -> Table:
    """Tabulate `rows`, which hold a site or a method, a column of the manifest, and its widest gap."""
    tests = p_columns([gap.size for *_, gap in rows])
    cells = [[name, column, *gap, *p] for (name, column, gap), p in zip(rows, tests, strict=True)]
    note = (
        "The two groups that lie furthest apart, of those that are large enough for an interval. Its 95% "
        "interval and p allow for that choice, and Holm's correction for all rows. Groups may also differ in "
        "how hard their cases are."
    )
    headings = [heading, "column", "higher", "lower", "gap", *P_HEADINGS]
    return Table.of(f"The gap in {metrics.LABELS[metric]} between groups", headings, cells, note)


def predictive_table(
    prevalence: float, heading: str, rows: Mapping[str, Mapping[str, Sequence[Draws]]]
) -> Table | Section:
    """Tabulate predictive values. `rows` has a site's or a method's metrics, at each place of a mean."""
    title, cells = f"Predictive values at a prevalence of {100 * prevalence:g}%", list[list[Cell]]()
    for name, found in rows.items():
        findings = [metric.partition("/")[2] for metric in found if metric.startswith("sensitivity/")]
        for finding in findings or [""]:
            rates = [found.get(f"{rate}/{finding}" if finding else rate, []) for rate in RATES]
            places = [predictive_values(a, b, prevalence) for a, b in zip(*rates, strict=False)]
            if places:
                values = [*rates, *zip(*places, strict=True)]
                cells.append([name, finding, *(estimate(mean_of(each), bounded=True) for each in values)])
    if not cells:
        return Section(title, text=NO_PREDICTIVE_VALUES)
    note = (
        "The positive predictive value (PPV) is the share of positive answers that would be right, and the "
        "NPV that of negative ones, if sensitivity and specificity stayed as they are. In brackets: 95% "
        "intervals."
    )
    table = Table.of(title, [heading, "finding", *RATES, "PPV", "NPV"], cells, note)
    has_findings = any(row[1] for row in cells)
    return table if has_findings else replace(table, cells=table.cells.drop(columns="finding"))


def confusions(groups: Mapping[str, Sequence[Countable]]) -> list[Table]:
    return [table for title, runs in groups.items() if (table := confusion(title, runs))]


def confusion(title: str, scores: Sequence[Countable]) -> Table | None:
    """Count images by true class (rows) and predicted class, summed over runs and shaded within each row.

    Folds that train on different sites may know different classes: those of the first run count.
    """
    runs = [counts for one in scores if (counts := one.counts()).matrix]
    runs = [one for one in runs if one.classes == runs[0].classes]
    if not runs or len(runs[0].classes) > MOST_ROWS:
        return None
    classes, size = runs[0].classes, len(runs[0].classes)
    columns = ["found", "missed", "false alarm", "cleared"] if runs[0].multilabel else classes
    cells = np.array([one.matrix for one in runs], float).sum(axis=0)  # NaN where any run's is withheld
    counts = np.nan_to_num(cells).astype(int).reshape(size, 2 if runs[0].multilabel else 1, -1)
    shades = counts / np.maximum(counts.sum(axis=2, keepdims=True), 1)
    texts = np.where(np.isnan(cells), "withheld", counts.reshape(size, -1).astype(str))
    return _matrix(title, classes, columns, texts, shades.reshape(size, -1))


def _matrix(title: str, names: list[str], columns: list[str], texts: np.ndarray, shades: np.ndarray) -> Table:
    rows = zip(names, texts.tolist(), shades.tolist(), strict=True)
    return Table.of(title, ["", *columns], [[name, *map(Shaded, own, shade)] for name, own, shade in rows])


def distance_section(runs: Sequence[RunFolder], more: str = "") -> Section:
    """Show the DCN paper's Fig. 1, at the first layer and over all, as the mean over runs."""
    found: dict[str, list[pd.DataFrame]] = {}
    for run in runs:
        state = load_checkpoint(run.path)
        if state is None or is_summed(state.best.summaries) or not 1 < len(state.best.summaries) <= MOST_ROWS:
            continue
        bank, parts = Bank(state.best.summaries, "pooled"), {}
        layers = [layer for site in run.summary()["sites"].values() for layer in site.get("own_weight", {})]
        if layers and (scale := state.best.weights.get(f"{layers[0]}.unseen.weight")) is not None:
            parts["first layer"] = slice(len(scale))
        sites = pd.Index(bank.sites, dtype=object)
        for title, channels in (parts | {"all layers": slice(None)}).items():
            matrix = distances(bank.rows[:, :2, channels].double().numpy())
            np.fill_diagonal(matrix, np.nan)
            found.setdefault(title, []).append(pd.DataFrame(matrix, sites, sites))
    matrices = []
    for title, frames in found.items():
        mean = pd.concat(frames).groupby(level=0).mean().sort_index(axis=1)
        texts = mean.map("{:.2f}".format).where(mean.notna(), "")
        shades = mean.fillna(0) / max(mean.max(axis=None), 1e-9)
        matrices.append(_matrix(title, [*mean.index], [*mean.columns], texts.to_numpy(), shades.to_numpy()))
    note = (
        "How far apart two training sites' feature means and deviations lie, in deviations of the pooled "
        "bank: the root mean square over channels. They come from the sites' summaries, and an unseen site "
        f"sends none. {more}"
    )
    return Section("Distances between sites' statistics", matrices=matrices, note=note)


def distances(rows: np.ndarray) -> np.ndarray:
    """Compare sites' [mean, variance] rows, [sites, 2, channels], in deviations of their pool."""
    points = np.stack([rows[:, 0], np.sqrt(rows[:, 1])], axis=1) / np.sqrt(rows[:, 1].mean(axis=0) + 1e-5)
    return np.array([np.sqrt(((points - point) ** 2).sum(axis=1).mean(axis=1)) for point in points])


def conditioning_section(
    entries: Mapping[str, Sequence[Mapping[str, Any]]],
    episodes: Mapping[str, pd.Series],
    order: Sequence[str] = (),
) -> Section:
    """Show the DCN paper's Fig. 4 as the mean of each group of sites' `entries`, and the episodes' loss."""
    weights = {}
    for name, sites in entries.items():
        by_depth = [
            (depth, w) for site in sites for depth, w in enumerate(site.get("own_weight", {}).values(), 1)
        ]
        weights[name] = pd.DataFrame(by_depth, columns=["layer", "w"]).set_index("layer")["w"]
    panels = [
        Panel("Weight on the image's own moments", "layer, from the input", "w", weights, (0, 1)),
        Panel("Meta-episodes at the server", "round", "loss", episodes),
    ]
    note = (
        "At w = 1 a layer normalises an image by its own moments, and at w = 0 by the bank's. "
        "The server's episodes fit the auto-encoders that give w."
    )
    return Section("Domain-conditioned normalisation", picture=line_figure(panels, order), note=note)


def settings_section(groups: Mapping[str, Mapping[str, object]]) -> Section:
    return Section(
        "Settings", parts=[Section(title, keys=keys, folded=True) for title, keys in groups.items()]
    )


def shown_settings(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the dotted keys that are set, without any path."""
    kept = {key: value for key, value in keys.items() if value not in (None, [], {})}
    kept = {key: value for key, value in kept.items() if key not in _PLACES and not place_of(key)}
    if not kept.get("probe.enabled"):
        kept = {key: value for key, value in kept.items() if not key.startswith("probe.")}
    for key in ("model.pretrained", "probe.pretrained"):
        if isinstance(kept.get(key), str):
            kept[key] = PurePath(kept[key]).name
    return kept


def model_of(keys: Mapping[str, Any]) -> str:
    """Describe the network of these dotted keys in a few words."""
    name = keys.get("model._target_") or keys["model.name"]
    start = "pretrained" if keys["model.pretrained"] else "from scratch"
    if keys.get("data.volumes.enabled") and (patch := keys.get("data.volumes.patch")):
        return f"{name}, {start}, {' x '.join(map(str, patch))} voxels"
    return f"{name}, {start}, {keys['data.image_size']} px{', in bags' if keys.get('data.bags') else ''}"


def examples_section(sites: Mapping[str, list[Example]], synthetic: bool) -> Section:
    kind = next((one.kind for found in sites.values() for one in found), "")
    parts = [
        Section(site, text="" if found else "No image was predicted wrongly.", examples=found)
        for site, found in sites.items()
    ]
    return Section(
        "The worst errors", parts=parts, warning="" if synthetic else _PRIVATE, note=_LEGENDS.get(kind, "")
    )


def run_examples(folder: RunFolder, scores: dict[str, ScoreTable], count: int) -> dict[str, list[Example]]:
    """Draw the `count` worst errors at each of these sites of a simulated run. It opens the data again."""
    config = folder.config()
    masks = config.task == "segmentation"
    if masks and config.data.is_synthetic:
        count = count or SYNTHETIC_OVERLAYS
    if not (count and scores):
        return {}
    federation = open_federation(
        config.data, seed=config.seed, num_clients=config.num_clients, held_out=config.held_out
    )
    args = {"model": config.model.args, "method": config.method.args}

    @functools.cache
    def bundle(path: Path) -> Bundle | None:
        return Bundle(path, "cpu", targets_of(config), args=args) if masks else None

    return {
        name: site_examples(
            site, Preprocessing.of(config.data), scores[name], count, bundle(folder.bundle_at(name))
        )
        for name, site in (federation.unseen | federation.train).items()
        if name in scores
    }


def site_examples(
    site: Site, preprocessing: Preprocessing, scores: ScoreTable, count: int, bundle: Bundle | None
) -> list[Example]:
    """Draw the `count` worst errors of `scores`. Masks are not stored, so `bundle` predicts them again."""
    images, truths = site.previews(preprocessing)
    rows = {path: row for row, path in enumerate(site.table["path"])}
    scores = scores.only(np.array([path in rows for path in scores.columns["path"]], bool))
    if isinstance(scores, ImageScores):
        return worst_errors(scores, lambda path: images[rows[path]], count)
    if isinstance(scores, ValueScores):
        return _furthest_values(scores, lambda path: images[rows[path]], count)
    assert bundle is not None and isinstance(bundle.task, Segmentation) and isinstance(scores, MaskScores)
    worst = _worst_masks(scores, count)
    chosen = [rows[path] for path, _ in worst]
    if not chosen:
        return []
    if bundle.plan.data.volumes.enabled:
        return list(_volume_examples(bundle, site.images(preprocessing), chosen, worst))
    assert truths is not None
    logits = bundle.outputs(images).logits[chosen] if bundle.adapts else bundle.outputs(images[chosen]).logits
    examples = []
    for (path, name), row, mask in zip(worst, chosen, logits.argmax(axis=1), strict=True):
        truth, found = (np.isin(one, bundle.task.structures[name]) for one in (truths[row], mask))
        dice = metrics.dice(truth, found) or 0
        examples.append(
            Example(_overlay(images[row], truth, found), path, name, f"Dice {dice:.2f}", "overlay")
        )
    return examples


def _volume_examples(
    bundle: Bundle, volumes: Any, chosen: list[int], worst: list[tuple[str, str]]
) -> Iterator[Example]:
    assert isinstance(bundle.task, Segmentation)
    outputs = bundle.each_output(volumes, rows=chosen)
    for (path, name), volume, (logits, _) in zip(worst, volumes[chosen], outputs, strict=True):
        part = bundle.task.structures[name]
        masks = volume.own_mask, volume.on_own_grid(logits[0])
        truth, found = (np.isin(mask, part, kind="sort") for mask in masks)
        picture = _thumbnail(_outlined_slices(volume, truth, found), 1024)
        yield Example(picture, path, name, f"Dice {metrics.dice(truth, found) or 0:.2f}", "slices")


def worst_errors(scores: ImageScores, pixels: Pixels, count: int) -> list[Example]:
    """Draw the wrongly predicted images whose true answer got the least probability."""
    targets, classes = scores.targets, np.array(scores.classes, dtype=object)
    if scores.multilabel:
        wrong = (targets >= 0) & (targets != scores.predicted)
        error = np.where(wrong, np.abs(targets - scores.probabilities), -1).max(axis=1)
    else:
        error = np.where(
            targets != scores.predicted, 1 - scores.probabilities[range(len(scores)), targets], -1
        )

    def named(answer: np.ndarray) -> str:
        return (", ".join(classes[answer == 1]) or "none") if scores.multilabel else classes[int(answer)]

    paths = scores.columns["path"]
    return [
        Example(
            _thumbnail(pixels(paths[i])), paths[i], named(targets[i]), f"called {named(scores.predicted[i])}"
        )
        for i in np.argsort(-error, kind="stable")[:count]
        if error[i] >= 0
    ]


def _furthest_values(scores: ValueScores, pixels: Pixels, count: int) -> list[Example]:
    paths, targets, said = scores.columns["path"], scores.targets, scores.predicted
    return [
        Example(_thumbnail(pixels(paths[i])), paths[i], f"{targets[i]:.4g}", f"predicted {said[i]:.4g}")
        for i in np.argsort(-np.abs(said - targets), kind="stable")[:count]
    ]


def _worst_masks(scores: MaskScores, count: int) -> list[tuple[str, str]]:
    """Return the path and the structure of the lowest Dice, taking the structures in turn."""
    ranked = [
        (rank, order, scores.columns["path"][row], name.partition("/")[2])
        for order, (name, values) in enumerate(scores.values.items())
        if name.startswith("dice/")
        for rank, row in enumerate(np.argsort(values, kind="stable")[:count])
        if values[row] < 1
    ]
    return [(path, structure) for _, _, path, structure in sorted(ranked)[:count]]


def _overlay(pixels: np.ndarray, truth: np.ndarray, found: np.ndarray) -> str:
    """Draw the image, and beside it a grey copy with the structure painted on."""
    painted = np.asarray(Image.fromarray(np.array(pixels)).convert("L").convert("RGB"), np.float32)
    for where, colour in ((truth & found, _GREEN), (truth & ~found, _YELLOW), (found & ~truth, _PINK)):
        painted[where] = 0.3 * painted[where] + 0.7 * np.array(colour)
    return _thumbnail(np.hstack([pixels, painted.astype(np.uint8)]), 512)


def _outlined_slices(volume: Volume, truth: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Draw slices side by side, upwards through the two masks, which are on the volume's own grid."""
    from scipy.ndimage import binary_erosion

    marked = np.flatnonzero((truth | found).any(axis=(1, 2)))
    marked = marked if len(marked) else np.arange(len(truth))
    places = [part[len(part) // 2] for part in np.array_split(marked, min(SLICES, len(marked)))]
    values = open_volume(volume.path, volume.steps).values[0].numpy()
    planes = scaled(values[places], volume.steps.channels[0], volume.steps)
    strip = np.zeros((SIDE, SLICES, SIDE, 3), np.uint8)
    for column, (place, plane) in enumerate(zip(places, planes, strict=True)):
        strip[:, column] = grey(plane, volume.grid, SIDE)
        for mask, colour, width in ((truth, _YELLOW, 2), (found, _BLUE, 1)):
            inside = shown(mask[place].astype(np.uint8), volume.grid, SIDE, Image.Resampling.NEAREST) > 0
            strip[:, column][inside & ~binary_erosion(inside, iterations=width)] = colour
    return strip.reshape(SIDE, SLICES * SIDE, 3)


def _thumbnail(pixels: np.ndarray, side: int = 160) -> str:
    content, image = io.BytesIO(), Image.fromarray(np.array(pixels))
    image.thumbnail((side, side))
    image.save(content, "PNG")
    return data_uri(content.getvalue(), "png")
