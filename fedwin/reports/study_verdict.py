"""What a study found, in words: which method to use, and how sure that is."""

from fedwin.analysis.intervals import Estimate
from fedwin.analysis.study import Analysis
from fedwin.reports.table import Column
from fedwin.store.study_folder import SINGLE_IMAGE
from fedwin.tasks.metrics import LABELS

FEDWIN = "fedwin"
REMEDIES = {  # by a word of the fault
    **dict.fromkeys(("diverged", "one class"), "Try more rounds, or a lower train.lr."),
    "site failed": "Each run's summary.json says why a site failed.",
    "copies": "fedwin check lists the copies: remove them from all sites but one.",
}


def study_verdict(analysis: Analysis) -> list[str]:
    """Sentences: the methods whose models failed, and then the answer among the others."""
    return [*failures(analysis), *comparison(analysis)]


def failures(analysis: Analysis) -> list[str]:
    """A sentence for each method that is not ranked, and then what may help."""
    found = [f"{name} is not ranked: {fault}." for name, fault in analysis.unranked.items()]
    causes = " ".join(analysis.unranked.values())
    return found + list(dict.fromkeys(remedy for sign, remedy in REMEDIES.items() if sign in causes))


def comparison(analysis: Analysis) -> list[str]:
    """Sentences, the answer first. Only federated methods that predict from one image compete."""
    scores = {
        name: score
        for name in analysis.ranked(analysis.methods)
        if analysis.design.arms[name].kind == SINGLE_IMAGE
        and (score := analysis.score(name)).value is not None
    }
    if len(scores) < 2:
        return []
    best, second, *others = sorted(scores, key=lambda name: (-(scores[name].value or 0), name == FEDWIN))
    rival = FEDWIN if FEDWIN in others else second
    lead = analysis.lead(best, rival)
    sentences = ["FedWIN is not ahead on these data."] * (rival == FEDWIN and best != "fedwin_plus")
    sentences.append(
        f"The best method at unseen sites is {best}, with a mean {LABELS[analysis.metric]} of "
        f"{Column('', 'interval').text(scores[best])}."
    )
    sentences.append(_advice(best, rival, lead))
    if lead.seeds == 1:
        sentences.append("That rests on one seed, and another may change the order.")
    if set(analysis.design.jobs()) - {run.job for found in analysis.candidates for run in found.runs}:
        sentences.append("Not every run has finished, so this may change.")
    return sentences


def _advice(best: str, rival: str, lead: Estimate) -> str:
    if lead.value is None:
        return f"It shares no finished seed with {rival}, so the two cannot be compared yet."
    margin = f"Its lead over {rival} is {Column('', 'difference').text(lead)}"
    if lead.sign > 0:
        return f"{margin}, which is clear: of the two, use {best}."
    if lead.low is None:
        return f"{margin}, with too few patients for an interval."
    return f"{margin}, which may be chance: these data do not show that either is better."
