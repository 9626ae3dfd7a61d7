"""What a site has agreed to in a run's secure sums. It is on disk, and outlasts any restart."""

import json
from dataclasses import dataclass, field

from fedwin.clients.admission import Refusal
from fedwin.clients.store import Store, read_record

FORMAT = 1
MOST_EPISODES = 4  # a run needs two, and one more if it resumes with other sites to weigh the probes


@dataclass
class Promises:
    store: Store
    name: str
    threshold: int = 0
    sums: dict[str, str] = field(default_factory=dict)  # by round or "the probes": what it helped to unmask
    episodes: list[str] = field(default_factory=list)  # the digests of those that it has answered

    @classmethod
    def load(cls, store: Store, run: str) -> "Promises":
        name = f"secure/{run}/promises.json"
        found = read_record(
            store,
            name,
            FORMAT,
            lambda kept: (int(kept["threshold"]), dict(kept["sums"]), list(kept.get("episodes", []))),
        )
        return cls(store, name, *found) if found else cls(store, name)

    def hold_threshold(self, threshold: int) -> None:
        """A server must not lower it by saying that sites have gone."""
        if threshold < self.threshold:
            raise Refusal("min_summed_sites", f"the run's threshold is {self.threshold}, not {threshold}.")
        if threshold > self.threshold:
            self.threshold = threshold
            self._save()

    def require_one_sum(self, subject: str, recipe: str) -> None:
        """Refuse a sum unlike the first: training repeats exactly, so their difference could bare a term."""
        if not recipe.startswith(self.sums.get(subject, "")):  # release 0.1.0 kept only its first half
            what = f"round {subject}" if subject.isdigit() else subject
            raise Refusal("repeated_round", f"there is a sum of {what} already, of other sites or inputs.")

    def record_sum(self, subject: str, recipe: str) -> None:
        self.require_one_sum(subject, recipe)
        self.sums[subject] = recipe
        self._save()

    def record_episode(self, question: str) -> None:
        """Refuse a run's fifth episode: the answers to many invented totals would bare the site's sums."""
        if question not in self.episodes:
            if len(self.episodes) >= MOST_EPISODES:
                raise Refusal(
                    "episodes", f"the site has answered {MOST_EPISODES} other episodes in this run."
                )
            self.episodes.append(question)
            self._save()

    def _save(self) -> None:
        values = {"format": FORMAT, "threshold": self.threshold, "sums": self.sums, "episodes": self.episodes}
        self.store.write(self.name, json.dumps(values).encode())
