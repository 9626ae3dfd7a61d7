"""`MODEL_CARD.md`: what a bundle is, how it scored, and when not to trust it."""

import re
from collections.abc import Callable, Iterable, Iterator

from fedwin.configs.plan import Plan
from fedwin.configs.schema import ModelConfig
from fedwin.data import Preprocessing
from fedwin.data.augmentation import MEAN, STD
from fedwin.data.bags import BAGS_NOTE
from fedwin.data.volumes.grid import VolumeSteps, sides
from fedwin.recipe import Recipe
from fedwin.store.bundle.metadata import (
    EPISODES_NOTE,
    Adaptation,
    BundleMetadata,
    Measured,
    ProbesRecord,
    Refit,
    SiteRecord,
    Training,
)
from fedwin.tasks import Segmentation
from fedwin.tasks.metrics import LABELS, label_of
from fedwin.words import counted

_FITS = {"stretch": "stretched to", "pad": "padded with black to", "crop": "cropped at the centre to"}


def model_card(description: BundleMetadata, recipe: Recipe, has_bank: bool) -> str:
    plan, metric = recipe.plan, LABELS[recipe.task.metric]
    parts = [
        "# Model card",
        "**This is research software, not a medical device. Do not use it to diagnose or treat anyone.**",
    ]
    training = description.training
    if training and training.synthetic:
        parts.append("**It was trained on synthetic images, and says nothing about real ones.**")
    if plan.data.bags:
        parts.append(BAGS_NOTE)
    if training and training.concerns:
        parts += ["## Read this first", _bullets(map(_plain, training.concerns))]
    for record in reversed(description.adaptations):
        header, *rows = adaptation_scores(record)
        title = "Adapted to" if record.changes else "Left unchanged at"
        sentences = _bullets(adaptation_sentences(record, _literal))
        parts += [f"## {title} {_literal(record.site)}", _table(header, rows), sentences]
    parts += [
        "## Model",
        _table(["", ""], _facts(description, recipe, has_bank)),
        "## Hospitals and scores",
        *(["These scores are those of the model before it was adapted."] if description.adapted_to else []),
        *_scores(training, metric),
        *(_probes(description.probes, metric) if description.probes else ()),
        "## Preprocessing",
        _volume_steps(VolumeSteps.of(plan.data))
        if plan.data.volumes.enabled
        else _preprocessing(description, plan),
        "## From outputs to a prediction",
        *_decision(description, plan),
        *(_refit(description.refit, description.positive_class) if description.refit else ()),
        "## Limits",
        _bullets(_limits(description, plan)),
    ]
    return "\n\n".join(parts) + "\n"


def _literal(text: str) -> str:
    """A user's text as a code span, in which Markdown and HTML mean nothing."""
    text = "".join(character if character.isprintable() else " " for character in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _plain(text: str) -> str:
    """A sentence that holds users' text, with the marks of Markdown and HTML escaped."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return re.sub(r"([\\`*\[\]<>&#|~]|\b_|_\b)", r"\\\1", text)


def adaptation_scores(record: Adaptation) -> list[list[str]]:
    """A table of the scores before and after, with its header first."""

    def cell(one: Measured) -> str:
        return _number(one.value) + (
            "" if one.low is None else f" ({_number(one.low)} to {_number(one.high)})"
        )

    columns = {"as received": record.before}
    if record.changes:
        columns["adapted (cross-validated)"] = record.after
    rows = (
        [LABELS[name], *(cell(column[name]) for column in columns.values())]
        for name in record.before
        if name in LABELS and name in record.after
    )
    return [["(95% interval)", *columns], *rows]


def adaptation_sentences(record: Adaptation, quoted: Callable[[str], str]) -> Iterator[str]:
    """What was done, how little the scores say, and what the weights now hold. Users' text is `quoted`."""
    site, changes = quoted(record.site), record.changes
    patients = f" of {counted(record.patients, 'patient')}" if record.patients else ""
    images = f"{counted(record.images, 'labelled image')}{patients} at {site}"
    if changes:
        yield f"The model {quoted(record.original)} was adapted to {images}."
    else:
        yield f"The model was kept as it is: on {images}, no change scored clearly better."
    if (step := changes.get("probes")) is not None:
        further = f", and moved {step:.0%} of the way to probes of those images alone" if step else ""
        yield f"The probes were centred on that hospital{further}."
    if "network" in changes:
        yield f"The network moved {changes['network']:.0%} of the way to one that was fine-tuned on them."
    if record.lacking:
        yield (
            f"There were too few images to learn anything of {', '.join(map(quoted, record.lacking))}. The "
            "model still predicts that, and these scores do not say how well."
        )
    chose = " They also chose how far to move, which flatters the adapted model." if changes else ""
    yield f"So few images give only a rough figure.{chose} Measure the model on other patients' images."
    if record.patients is None:
        yield "No patient was named, so each image counted as another patient's."
    if changes:
        held = "have learnt from each of those images and its label"
        if changes == {"probes": 0}:
            held = "hold the mean logits of those images"
        yield (
            f"The weights now {held}, with no differential privacy, and may reveal something of them. "
            "Guard this bundle as you guard the images. It suits that hospital only."
        )


def _limits(description: BundleMetadata, plan: Plan) -> Iterator[str]:
    training = description.training
    yield (
        "Scores elsewhere do not say how it works on your images. Measure that first: "
        "`python -m fedwin.evaluate bundle=THIS_FOLDER data.path=YOUR_LABELLED_IMAGES out=EVAL`."
    )
    yield (
        "Training hospitals' validation images also went into the run's choices, so their scores are "
        "optimistic. An unseen hospital's score is an independent test only if none of its images or "
        "patients was also at a training hospital."
    )
    yield "It knows only the classes above, and gives probabilities for any image whatever."
    if not plan.data.masks and description.refit is None:
        yield (
            "A probability depends on how common each class is. Refit it on your images (`refit=true`) "
            "before you read it as a risk."
        )
    if description.decision.unfamiliar_above is not None:
        yield "An image that is not flagged `unfamiliar` can still be predicted wrongly."
    if training and training.grouped_by:
        yield f"The run's report breaks its scores down by {_literal(training.grouped_by)} alone."
    else:
        yield "This card gives no score for any group of patients or of devices."
    if plan.privacy.epsilon is None:
        yield "It was learnt without differential privacy, and may reveal something of its training images."
        return
    units = {site.unit for site in training.sites.values() if site.role == "train"} if training else set()
    if units != {"patient"}:
        yield "Where differential privacy covers each image, a patient with several is protected far less."
    yield (
        "Differential privacy does not cover class names, or the images that were scored, which also went "
        "into the run's choices. The training counts above carry noise, and count patients where those are "
        "what is protected."
    )


def _rounds(training: Training | None, plan: Plan) -> str:
    if training is None:
        return f"at most {plan.rounds}"
    last = training.last_round or plan.rounds
    early = f" (it stopped before the planned {plan.rounds})" if last < plan.rounds else ""
    return f"{last}{early}, of which round {training.round} was kept"


def _privacy(training: Training | None, plan: Plan) -> str:
    """The most that any site spent, and the unit that each protected."""
    keys, paid = plan.privacy, {}
    if training:
        paid = {name: site for name, site in training.sites.items() if site.epsilon is not None}
    if not paid:
        return f"epsilon at most {keys.epsilon:.3g} at delta {keys.delta:g}"
    units = {
        site.unit: [_literal(name) for name in paid if paid[name].unit == site.unit] for site in paid.values()
    }
    where = {unit: f" at {', '.join(names)}" if len(units) > 1 else "" for unit, names in units.items()}
    each = (f"for each training {unit}{at}" for unit, at in where.items())
    spent = max(site.epsilon or 0 for site in paid.values())
    return f"epsilon {spent:.3g} at delta {keys.delta:g}, {'; '.join(each)}"


def _role(site: SiteRecord) -> str:
    return "asked, but never trained" if site.rounds_trained == 0 else site.role


def _table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([re.sub(r"(\\*)\|", r"\1\1\\|", str(cell)) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _number(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.3f}"


def _facts(description: BundleMetadata, recipe: Recipe, has_bank: bool) -> Iterator[tuple[str, str]]:
    plan, task, single_image = recipe.plan, recipe.task, recipe.method.single_image
    yield "Model hash", _literal(description.model_hash())
    yield "Task", plan.task
    if task.outcomes:
        yield "Findings" if plan.data.findings else "Classes", ", ".join(map(_literal, task.outcomes))
    if isinstance(task, Segmentation):
        parts = (f"{_literal(name)} ({' + '.join(map(str, own))})" for name, own in task.structures.items())
        yield "Structures, and their classes", ", ".join(parts)
    if description.positive_class is not None:
        yield "Positive class", _literal(description.positive_class)
    yield "Method", _literal(description.architecture["method"]["name"])
    if plan.has_network:
        yield "Network", _literal(description.architecture["model"]["name"])
        yield "Rounds", _rounds(description.training, plan)
    if description.has_probes:
        frozen = f"{_literal(plan.probe.model)} at {plan.probe.image_size} px"
        yield (
            "Probes on",
            f"{frozen}, whose weights have the SHA-256 {_literal(str(plan.probe.weights_sha256))}",
        )
    if plan.privacy.epsilon is not None:
        uncovered = ". It does not cover the images that it was adapted to" if description.adapted_to else ""
        yield "Differential privacy", _privacy(description.training, plan) + uncovered
    yield "Needs", "one image" if single_image else "many images of one hospital at once, on which it adapts"
    if has_bank:
        rows = "each training hospital's own row, scale and shift"
        yield "Bank", "the training hospitals' statistics, pooled" if plan.method.bank == "pooled" else rows
    yield (
        "Made with",
        ", ".join(_literal(f"{name} {number}") for name, number in description.versions.items()),
    )


def _scores(training: Training | None, metric: str) -> Iterator[str]:
    if training is None or not training.sites:
        yield "This copy lists no hospital. The server's copy has their scores, and each hospital its own."
        return
    yield _table(
        [
            "Hospital",
            "Role",
            "Training images",
            "Images scored",
            f"This bundle's {metric}",
            "With site state",
        ],
        (
            [
                _literal(name),
                _role(site),
                0 if site.rounds_trained == 0 else site.train_images,
                site.images,
                _number(site.score),
                _number(site.site_view_score) if site.role == "train" else "",
            ]
            for name, site in training.sites.items()
        ),
    )
    yield (
        "A training hospital is scored on its validation images, with its own statistics left out of any "
        "bank; its site state stays with it. An unseen hospital is scored on all its images."
    )
    if absent := [_literal(name) for name, site in training.sites.items() if not site.images]:
        yield f"No image was scored at {', '.join(absent)}: it did not answer, or had no score to send."
    if all(site.role == "train" for site in training.sites.values()):
        yield "**No hospital was held out, so nothing here measures the model at a new one.**"


def _probes(record: ProbesRecord, metric: str) -> Iterator[str]:
    yield "## What to expect of the probes"
    yield _table(
        ["Training hospital", "Probes solved", "Images", metric],
        (
            [_literal(name), each.how, each.images, _number(each.score)]
            for name, each in record.episodes.items()
        ),
    )
    yield EPISODES_NOTE
    if (share := record.network_share) is not None:
        yield f"In a prediction, the trained network counts {share:.2f}, and the probes {1 - share:.2f}."
    yield _table(
        ["Layer and window", "Weight", f"Mean {metric} alone"],
        ([_literal(name), _number(each.weight), _number(each.score)] for name, each in record.probes.items()),
    )


def _levels(settings: ModelConfig) -> str:
    if settings.mean is None and settings.std is None:
        return "ImageNet's means and deviations"
    mean, std = (", ".join(f"{n:g}" for n in each) for each in (settings.mean or MEAN, settings.std or STD))
    return f"the means {mean} and the deviations {std}"


def _preprocessing(description: BundleMetadata, plan: Plan) -> str:
    steps = Preprocessing.from_dict(description.preprocessing)
    lines = [
        "Images are read as 8 bits.",
        f"Of a file with several frames, the {steps.frame} is read."
        if steps.frame in ("first", "middle")
        else "A file with several frames is refused.",
        *(["They are turned to grey."] if steps.greyscale else []),
        *(["Their dark border is trimmed."] if steps.trim_border else []),
        f"They are {_FITS[steps.fit]} {steps.shape[0]} x {steps.shape[1]} RGB pixels, bicubically.",
    ]
    if steps.window:
        lines.append(f"Deeper values go through a window {steps.window[1]:g} wide about {steps.window[0]:g}.")
    elif steps.bit_depth:
        lines.append(f"Deeper values are taken to have {steps.bit_depth} bits.")
    if plan.has_network:
        lines.append(f"The network normalises channels, from 0 to 1, with {_levels(plan.model)}.")
    if description.has_probes:
        lines.append(f"The probes' frozen network normalises them with {_levels(plan.probe.backbone)}.")
    return _bullets(lines)


def _volume_steps(steps: VolumeSteps) -> str:
    patch, (centre, width) = sides(steps.patch[::-1]), steps.window
    scales = {
        "mr": "MRI, scaled by each volume's own percentiles",
        "ct": f"CT, in a window {width:g} Hounsfield units wide about {centre:g}",
    }
    lines = [
        "Volumes are turned by their affines, so that x runs rightwards, y forwards and z upwards.",
        f"They are resampled to {sides(steps.spacing[::-1])} mm, and seen through windows of {patch} voxels."
        if steps.spacing
        else f"They are resized to {patch} voxels.",
        *(f"Channel {number} is {scales[kind]}." for number, kind in enumerate(steps.channels, 1)),
    ]
    return _bullets(lines)


def _decision(description: BundleMetadata, plan: Plan) -> Iterator[str]:
    decision, classes = description.decision, description.classes
    lines = [f"Logits are divided by the temperature {decision.temperature:.3g}."]
    if description.has_probes and plan.has_network:
        shape = " x ".join(map(str, plan.data.image_shape))
        average = "Logits are those of a mean of the network's and the probes' calibrated probabilities."
        lines = [f"The network sees the image at {shape} pixels.", average, *lines]
    if decision.offsets:
        offsets = (f"{_literal(name)} {value:+.3f}" for name, value in decision.offsets.items())
        lines.append(f"Then offsets are added: {', '.join(offsets)}.")
    cuts = zip(classes, decision.cuts(classes), strict=True)
    thresholds = ", ".join(f"{_literal(name)} {cut:.3g}" for name, cut in cuts)
    if plan.data.masks:
        lines = ["Probabilities are enlarged to the image's size, and a pixel gets its most probable class."]
    elif scale := plan.label_scale:
        whose = "A mean of the network's and the probes' outputs" if len(lines) > 1 else "The output"
        lines = [f"{whose} is multiplied by {scale.deviation:.4g}, and {scale.mean:.4g} is added."]
    elif plan.data.findings:
        lines.append(f"A finding is predicted from its threshold upwards: {thresholds}.")
    elif description.positive_class is not None:
        positive = _literal(description.positive_class)
        lines.append(f"{positive} is predicted from the threshold {decision.threshold:.3g} upwards.")
    elif decision.thresholds:
        lines.append(
            f"The class wins whose probability is the highest multiple of its threshold: {thresholds}."
        )
    else:
        lines.append("The most probable class is predicted.")
    if decision.unfamiliar_above is None:
        lines.append("It cannot flag `unfamiliar` images: that takes probes, without differential privacy.")
    else:
        origin = (
            "the training images, in the frozen network's features" if description.has_probes else "the bank"
        )
        lines.append(
            f"An image is `unfamiliar` beyond the distance {decision.unfamiliar_above:.3g} from {origin}."
        )
    yield _bullets(lines)
    if description.refit is None and description.adapted_to:
        yield "Adapting reset the thresholds of what it moved, and did not calibrate the probabilities again."
    elif description.refit is None and not plan.label_scale:
        rest = " The episodes calibrated the probes, and gave any cut-off." if description.has_probes else ""
        chosen = "Thresholds and temperatures were chosen on the training hospitals' validation images"
        yield f"{chosen}, where they had enough.{rest}"


def _refit(refit: Refit, positive: str | None) -> Iterator[str]:
    positive = positive and _literal(positive)
    aim = "balanced accuracy"
    if refit.sensitivity is not None:
        aim = f"a {label_of('sensitivity', positive)} of {refit.sensitivity:g}"
    yield (
        f"The calibration and thresholds were refitted for {aim} on {refit.images} images of "
        f"{_literal(refit.site)}, and suit that hospital only. The scores above are those of the original, "
        f"{_literal(refit.original)}. By cross-validation the refit scores:"
    )
    means = (
        (label_of(name, positive), _number(value)) for name, value in refit.metrics.items() if name in LABELS
    )
    yield _table(["Metric", "Value"], means)
