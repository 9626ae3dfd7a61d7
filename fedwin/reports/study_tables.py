"""A study's tables, and their files."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedwin.analysis.intervals import Draws, Estimate, Grouping, estimate, mean_of
from fedwin.analysis.study import Analysis, Place
from fedwin.analysis.study_gain import Gain, federated_methods, gains, same_images, went_wrong
from fedwin.data import merge_classes
from fedwin.data.labels import name_key
from fedwin.data.listing import some
from fedwin.files import csv_text, write_atomically
from fedwin.methods import printed_name
from fedwin.reports.sections import RATES, gaps_table, predictive_table, shown_settings
from fedwin.reports.table import P_HEADINGS, Brief, Cell, Difference, Table, article, p_columns
from fedwin.store.study_folder import DEEPALL, MANY_IMAGES, POOLED, SINGLE_IMAGE, RunKey
from fedwin.tasks.metrics import BY_PATIENT, LABELS, headings_of, span
from fedwin.words import counted

SECTIONS = {
    SINGLE_IMAGE: "",
    MANY_IMAGES: "These need many images from the unseen site",
    POOLED: "References that pool images",
    DEEPALL: "References that pool images",
}
UNRANKED = "Not ranked: failed training, one answer, or copied images"
VERDICTS = {1: "better", -1: "worse", 0: "no clear difference"}
ARM_NAMES = {  # how papers print the arms that are only settings of some method
    "aug_mix": "AugMix",
    "auto_augment": "AutoAugment",
    "cutmix": "CutMix",
    "deepall": "DeepAll",
    "instance_norm": "IN",
    "rand_augment": "RandAugment",
    "random_erasing": "Random erasing",
    "win_win_early": "WIN-WIN (early)",
}
_PARTS = {
    "findings": ("auc", "finding"),
    "structures": ("dice", "structure"),
    "distances": ("hd95", "structure, in pixels"),
    "distances_mm": ("hd95_mm", "structure"),
}
_OPTIONAL: tuple[str, ...] = (
    "unseen_sites",
    "gain",
    "differences",
    "p_values",
    "metrics",
    "predictive_values",
)
_OPTIONAL += ("training_sites", *_PARTS, "groups", "gaps", "patients", "sweep")

Column = tuple[str, Mapping[str, Cell]]  # a heading, and the cell of each method that has one


def study_tables(analysis: Analysis) -> dict[str, Table]:
    """Return the tables by the stems of their files. Methods go by the names that the user gave."""
    return _Tables(analysis, for_paper=False).all()


def write_tables(folder: Path, analysis: Analysis, tables: dict[str, Table]) -> None:
    """Write `tables` as CSV and Markdown, their like in a paper's words as LaTeX, and `estimates.csv`."""
    for name in (name for name in _OPTIONAL if name not in tables):  # left by an earlier report
        for suffix in ("csv", "md", "tex"):
            (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    for name, for_paper in _Tables(analysis, for_paper=True).all().items():
        write_atomically(folder / f"{name}.csv", tables[name].csv())
        write_atomically(folder / f"{name}.md", tables[name].markdown())
        write_atomically(folder / f"{name}.tex", for_paper.latex(name))
    write_atomically(folder / "estimates.csv", _estimates(analysis))
    main = tables.get("unseen_sites")
    chart = {"../figures/chart.pdf": f"{main.heading}, with 95% intervals."} if main else {}
    write_atomically(folder / "all.tex", article(tables, chart))


def printed_names(arms: Collection[str]) -> dict[str, str]:
    """Return how a paper prints each arm. One keeps its key if a user's variant has its printed name."""
    names = {arm: ARM_NAMES.get(arm) or printed_name(arm) for arm in arms}
    return {arm: arm if name in arms else name for arm, name in names.items()}


def method_sections(analysis: Analysis) -> dict[str, list[str]]:
    """Return the methods under each heading of a table or chart."""
    found: dict[str, list[str]] = {}
    for name in sorted(analysis.methods, key=lambda name: name in analysis.unranked):
        heading = UNRANKED if name in analysis.unranked else SECTIONS[analysis.design.arms[name].kind]
        found.setdefault(heading, []).append(name)
    return found


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


class _Tables:
    """Builds a study's tables. A paper's have printed names, and a capital on headings that are no user's."""

    def __init__(self, analysis: Analysis, for_paper: bool) -> None:
        self.analysis, self.design, self.for_paper = analysis, analysis.design, for_paper
        self.names = (
            printed_names(analysis.methods) if for_paper else {name: name for name in analysis.methods}
        )
        self.baselines = (
            printed_names(analysis.baselines) if for_paper else {n: n for n in analysis.baselines}
        )
        self.heading = _capitalised if for_paper else str
        self.metric = _capitalised(LABELS[analysis.metric])

    def all(self) -> dict[str, Table]:
        analysis = self.analysis
        tables = {"unseen_sites": self.unseen_sites()} if analysis.methods else {}
        if analysis.baselines:
            tables["gain"] = self.gain()
        if analysis.reference:
            tables["differences"] = self.differences(analysis.reference)
            tables["p_values"] = self.p_values(analysis.reference)
        if analysis.methods:
            tables["metrics"] = self.metrics()
            if analysis.prevalence and (predictive := self.predictive_values(analysis.prevalence)):
                tables["predictive_values"] = predictive
            tables["training_sites"] = self.training_sites()
        for stem, (metric, kind) in _PARTS.items():
            if parts := [name for name in analysis.metrics if name.startswith(f"{metric}/")]:
                tables[stem] = self.breakdown(f"{LABELS[metric]} by {kind}", parts)
        if groups := analysis.groups:
            note = (
                f" A site counts towards a group if it has {self.design.shared['min_images']} of its "
                "images, so compare methods within a column, and columns with care."
            )
            parts = [f"group/{name}" for name in groups.names]
            tables["groups"] = self.breakdown(f"{self.metric} by {groups.column}", parts, note)
            tables["gaps"] = self.gaps(groups)
        if BY_PATIENT in analysis.metrics:
            tables["patients"] = self.patients()
        if self.design.sweep:
            tables["sweep"] = self.sweep()
        tables["data"] = self.data()
        return {stem: replace(table, synthetic=self.design.synthetic) for stem, table in tables.items()}

    def scores(self, metric: str | None = None) -> dict[str, Estimate]:
        return {name: self.analysis.score(name, metric) for name in self.names}

    def scores_at(self, places: list[Place], metric: str | None = None) -> dict[str, Brief]:
        return {name: Brief(**vars(self.analysis.score(name, metric, places))) for name in self.names}

    def gains(self, places: list[Place] | None = None) -> dict[str, Difference]:
        paired = (name for name in self.names if name not in (self.analysis.reference, DEEPALL))
        return {name: Difference(**vars(self.analysis.gain(name, places=places))) for name in paired}

    def by_method(self, title: str, columns: list[Column], note: str) -> Table:
        """Set the columns side by side, with a row for each method that has a cell."""
        rows, sections = [], []
        for section, methods in method_sections(self.analysis).items():
            for method in methods:
                if any(method in cells for _, cells in columns):
                    rows.append([self.names[method], *(cells.get(method, "") for _, cells in columns)])
                    sections.append(section)
        return Table.of(title, [self.heading("method"), *(name for name, _ in columns)], rows, note, sections)

    def spread(self) -> str:
        """Say what stands beside a mean."""
        known = [bool(site["patients"]) for site in self.design.sites.values()]
        units = "patients" if all(known) else "patients (images, where unknown)" if any(known) else "images"
        if len({run.job.seed for run in self.analysis.runs}) > 1:
            return f"Mean ± deviation over seeds. In brackets: 95% intervals over {units} and seeds."
        caveat = "With one seed they leave out the variation of training."
        return f"In brackets: 95% intervals over {units}. {caveat}"

    def unseen_sites(self) -> Table:
        """Build the main table. A paper's leaves out the columns that its caption can replace."""
        places, means, note = self.analysis.columns(), self.scores(), self.spread()
        columns: list[Column] = [(name, self.scores_at(part)) for name, part in places.items()]
        columns.append((self.heading("mean"), means))
        seeds = {name: mean.seeds for name, mean in means.items()}
        if self.for_paper and len(set(seeds.values())) == 1:
            note += f" {counted(max(seeds.values()), 'seed')}."
        else:
            columns.append((self.heading("seeds"), seeds))
        if reference := self.analysis.reference:
            gains = self.gains()
            columns.append((self.heading(f"difference from {self.names[reference]}"), gains))
            note += " Differences are paired; one whose interval holds zero is no clear difference."
            if self.for_paper:
                note += " Clear differences are bold."
            else:
                columns.append(("verdict", {name: _verdict(gain) for name, gain in gains.items()}))
        if deepall := self.names.get(DEEPALL):
            note += (
                f" {deepall} trains at every site, and is scored on the images that it kept for validation."
            )
        sizes = {name: self.design.sites[name]["images"] for name in places if name in self.design.sites}
        least = self.design.shared.get("min_images", 0)
        if small := {name: size for name, size in sizes.items() if size is not None and size < least}:
            note += (
                f" A site with under min_images={least} images sends no score ({some(small)}): "
                f"a study with min_images={min(small.values())} has them all."
            )
        return self.by_method(f"{self.metric} at unseen sites", columns, note)

    def differences(self, reference: str) -> Table:
        places = [*self.analysis.columns().items(), (self.heading("mean"), None)]
        return self.by_method(
            f"{self.metric}: difference from {self.names[reference]}",
            [(name, self.gains(part)) for name, part in places],
            "Paired, with 95% intervals. Bold where the interval leaves out zero; no correction for multiple "
            "comparisons.",
        )

    def p_values(self, reference: str) -> Table:
        """Test the mean differences as one family, and all those at single sites or folds as another."""
        means, places = self.gains(), self.analysis.columns()
        tests = dict(zip(means, p_columns([*means.values()]), strict=True))
        columns: list[Column] = [(self.heading("mean difference"), means)]
        columns += [
            (text, {name: own[i] for name, own in tests.items()}) for i, text in enumerate(P_HEADINGS)
        ]
        each = {(place, name): gain for place in places for name, gain in self.gains(places[place]).items()}
        corrected = dict(zip(each, p_columns([*each.values()]), strict=True))
        for place in places if len(places) > 1 else ():
            columns.append((f"{place}: {P_HEADINGS[1]}", {name: corrected[place, name][1] for name in means}))
        note = (
            "Two-sided, from the resamples that give the intervals. Holm's correction is over all methods "
            "for the mean, and over all methods and columns for the rest. Before it, no p can be under "
            f"{2 / (self.analysis.resamples + 1):.1g}: more resamples lower that."
        )
        return self.by_method(f"{self.metric}: p-values against {self.names[reference]}", columns, note)

    def by_place(self, method: str, metrics: Iterable[str]) -> list[dict[str, Draws]]:
        """Return the method's draws of these metrics at each held-out site of each fold."""
        places = (place for part in self.analysis.columns().values() for place in part)
        return [{name: self.analysis.draws(method, name, [place]) for name in metrics} for place in places]

    def predictive_values(self, prevalence: float) -> Table | None:
        rates = [name for name in self.analysis.metrics if name.partition("/")[0] in RATES]
        rows = {
            printed: {name: [own[name] for own in places if own[name]] for name in rates}
            for method, printed in self.names.items()
            if (places := self.by_place(method, rates))
        }
        table = predictive_table(prevalence, self.heading("method"), rows)
        return (
            replace(table, note=f"Means over unseen sites. {table.note}")
            if isinstance(table, Table)
            else None
        )

    def gaps(self, groups: Grouping) -> Table:
        metric, rows = self.analysis.metric, []
        for method in (name for name in self.names if name != DEEPALL):
            places = self.by_place(method, [f"group/{name}" for name in groups.names])
            sites = [{name: own[f"group/{name}"] for name in groups.names} for own in places]
            rows += [(self.names[method], *item) for item in groups.gaps(sites, span(metric)).items()]
        table = gaps_table(metric, self.heading("method"), rows)
        return replace(table, note=f"Groups are compared within each unseen site that has both. {table.note}")

    def gain(self) -> Table:
        """Set each site's own model beside each federated one. The sites and their mean are two families."""
        found, tests = gains(self.analysis), dict[Gain, list[Cell]]()
        for family in (
            [one for one in found if one.site is None],
            [one for one in found if one.site is not None],
        ):
            tests |= zip(family, p_columns([one.gain for one in family]), strict=True)
        columns: dict[str, list[Cell]] = {
            "baseline": [self.baselines[one.baseline] for one in found],
            "site": [self.heading("mean over sites") if one.site is None else one.site for one in found],
            "method": [self.names.get(one.method or "", "") for one in found],
            "alone": [Brief(**vars(one.alone)) if one.method else one.alone for one in found],
            "federated": [Brief(**vars(one.federated)) for one in found],
            "gain": [Difference(**vars(one.gain)) for one in found],
            **{text: [tests[one][i] for one in found] for i, text in enumerate(P_HEADINGS)},
        }
        shown = [*columns] if any(one.method for one in found) else ["baseline", "site", "alone"]
        shown = shown if len(self.baselines) > 1 else shown[1:]
        return Table.of(
            f"What each site gains in {LABELS[self.analysis.metric]} over training alone",
            [name if name in P_HEADINGS else self.heading(name) for name in shown],
            list(zip(*(columns[name] for name in shown), strict=True)),
            " ".join(self.gain_notes(found)),
        )

    def gain_notes(self, found: list[Gain]) -> Iterator[str]:
        """Say how the sites are scored, and whatever else but federation differs between the two sides."""
        analysis = self.analysis
        yield (
            "Each site is scored on its own validation images; a federated score is the mean over the folds "
            "in which it trains. Alone, those same images choose its round and threshold, which flatters it "
            f"somewhat. {self.spread()} Holm's correction is over all sites' rows, and apart over the means."
        )
        for baseline, printed in self.baselines.items():
            scored = [one.site for one in found if one.baseline == baseline and one.site is not None]
            training = self.design.sites.keys() - self.design.held_out(RunKey(baseline, "", "", 0))
            if unscored := sorted(training - set(scored)):
                yield f"{printed} has no score at {some(unscored, 10)}: see its run's summary.json."
            if failed := [site for site in dict.fromkeys(scored) if went_wrong(analysis, baseline, site)]:
                yield (
                    f"A run of {printed} diverged, missed a step, or gave one answer for every image, so the "
                    f"gain may be too high at {some(failed, 10)}."
                )
            for method in federated_methods(analysis):
                if not same_images(analysis, baseline, method):
                    yield f"{self.names[method]} is left out: it validates on other images than {printed}."
                elif keys := _differing_keys(analysis, baseline, method):
                    yield f"{self.names[method]} also differs from {printed} in {some(keys, 10)}."
        for method in federated_methods(analysis):
            if fault := analysis.unranked.get(method):
                yield f"No gain of {self.names[method]} is tested or called clear: {fault}."
        if self.design.shared.get("num_clients") and not self.design.synthetic:
            yield "A site that num_clients divides has no gain."
        if self.design.sweep:
            yield "The sweep chooses one setting for all sites that train alone."

    def metrics(self) -> Table:
        analysis, note = self.analysis, self.spread()
        headings = headings_of(analysis.metrics, analysis.metric, analysis.positive_class)
        columns: list[Column] = [(self.heading(text), self.scores(name)) for name, text in headings.items()]
        if BY_PATIENT in headings:
            note += " The mean by patient is over the sites whose patients are known."
        deepall = self.names.get(DEEPALL)
        if deepall and "auc" in headings:
            ratios = {name: analysis.corrected_auc(name) for name in self.names if name != DEEPALL}
            columns.append(("m-cAUC", ratios))
            note += f" m-cAUC is the mean over unseen sites of the AUC divided by {deepall}'s AUC there."
        if "sensitivity" in headings:
            note += " The threshold is chosen on the training sites."
        sites, lowest = {}, {}
        for name in self.names:
            sites[name], lowest[name] = analysis.worst_site(name)
        columns.append((self.heading(f"lowest {LABELS[analysis.metric]}"), lowest))
        columns.append((self.heading("worst site"), sites))
        return self.by_method("Every metric, as the mean over unseen sites", columns, note)

    def patients(self) -> Table:
        columns: list[Column] = [
            (f"{name}, by {unit}", self.scores_at(part, metric))
            for name, part in self.analysis.columns().items()
            for unit, metric in (("image", None), ("patient", BY_PATIENT))
        ]
        note = "A patient counts once for each label that they have, with the mean over those images."
        return self.by_method(f"{self.metric} by image and by patient", columns, note)

    def training_sites(self) -> Table:
        draws: dict[str, dict[str, Draws]] = {fold: {} for fold in self.design.folds}
        for run in self.analysis.runs:
            if run.train_mean is not None and run.job.method in self.names:
                draws[run.fold].setdefault(run.job.method, {})[run.job.seed] = np.array([run.train_mean])
        without = self.heading("without ") if self.design.protocol == "leave_one_out" else ""
        parts = [(without + fold, own) for fold, own in draws.items() if own]
        means = {name: mean_of([own.get(name, {}) for _, own in parts]) for name in self.names}
        return self.by_method(
            f"{self.metric} at the training sites",
            [
                (heading, {name: estimate(own.get(name, {})) for name in self.names})
                for heading, own in [*parts, (self.heading("mean"), means)]
            ],
            "Each fold's mean over its training sites, on their validation images in the site view; "
            "± deviation over seeds. The same images choose the round, so these scores are somewhat high.",
        )

    def breakdown(self, title: str, metrics: list[str], note: str = "") -> Table:
        """Give each `<metric>/<part>` a column. DeepAll has a row only if it has a score."""
        columns = [(metric.partition("/")[2], self.scores(metric)) for metric in metrics]
        if not any(DEEPALL in scores and scores[DEEPALL].seeds for _, scores in columns):
            for _, scores in columns:
                scores.pop(DEEPALL, None)
        return self.by_method(title, [*columns], f"The mean over unseen sites. {self.spread()}{note}")

    def sweep(self) -> Table:
        headings = [
            "method",
            "fold",
            "setting",
            f"validation {LABELS[self.analysis.metric]}",
            "seeds",
            "chosen",
        ]
        rows = [
            (
                (self.names | self.baselines)[one.method],
                one.fold,
                one.setting,
                one.validation,
                len(one.runs),
                "yes" if one.chosen else "",
            )
            for one in self.analysis.candidates
        ]
        note = "A setting is chosen on the validation images of the fold's training sites alone."
        return Table.of("The sweep", [*map(self.heading, headings)], rows, note)

    def data(self) -> Table:
        sites = self.design.sites
        spelt = {
            name_key(name): name for name in merge_classes([*site["classes"]] for site in sites.values())
        }
        classes = dict.fromkeys(
            (spelt[name_key(name)] for site in sites.values() for name in site["classes"]), 0
        )
        rows = []
        for name, site in sites.items():
            counts: dict[str, int | str] = dict(classes)
            for own, count in site["classes"].items():
                before = counts[label := spelt[name_key(own)]]
                counts[label] = "withheld" if count is None or isinstance(before, str) else before + count
            sizes = [site["images"], "unknown" if site["patients"] == 0 else site["patients"]]
            rows.append([name, *("withheld" if size is None else size for size in sizes), *counts.values()])
        return Table.of("The data", [*map(self.heading, ("site", "images", "patients")), *classes], rows)


def _differing_keys(analysis: Analysis, *arms: str) -> list[str]:
    """Return the keys, besides the method's own, that are not the same in the runs of two arms."""
    chosen = {(run.job.method, run.job.setting) for run in analysis.runs if run.job.method in arms}
    settings = [shown_settings(analysis.design.arms[arm].settings[label]) for arm, label in chosen]
    keys = {key for own in settings for key in own if len({str(other.get(key)) for other in settings}) > 1}
    if "probe.enabled" in keys:
        keys = {key for key in keys if not key.startswith("probe.")} | {"probe.enabled"}
    return sorted(key for key in keys if not key.startswith("method."))


def _verdict(gain: Estimate) -> str:
    if not gain.ranks:
        return "not ranked"
    return "" if gain.low is None else VERDICTS[gain.sign]


def _estimates(analysis: Analysis) -> str:
    """Return every method, metric and held-out site as CSV. A row without a site is the mean over sites."""
    design, rows = analysis.design, []
    places = [(fold, site) for fold, sites in design.folds.items() for site in sites]
    for method in analysis.methods:
        for metric in analysis.metrics:
            for place in [*places, None]:
                score = analysis.score(method, metric, [place] if place else None)
                if score.value is not None:
                    gain = analysis.gain(method, metric, [place] if place else None)
                    figures = score.value, score.sd, score.low, score.high, score.seeds
                    rows.append(
                        [method, metric, *(place or ("", "")), *figures, gain.value, gain.low, gain.high]
                    )
    header = "method metric fold site value sd low high seeds difference difference_low difference_high data"
    same = "synthetic" if design.synthetic else "real", analysis.positive_class
    return csv_text([*header.split(), "positive_class"], ([*row, *same] for row in rows))
