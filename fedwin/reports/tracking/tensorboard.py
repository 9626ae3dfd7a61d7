"""`track=tensorboard`: event files in `RUN/tensorboard`."""

from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from fedwin.tracker import Tracker

ROUND = "round"  # written after a round's other figures, so it marks that round as whole


class TensorBoard(Tracker):
    writer: SummaryWriter | None = None

    def start(self, folder: Path, settings: dict[str, Any]) -> int:
        place = (folder / "tensorboard").absolute()
        place.mkdir(mode=0o700, exist_ok=True)
        earlier = EventAccumulator(str(place)).Reload()
        self.settings, self.writer = settings, SummaryWriter(str(place))
        return earlier.Scalars(ROUND)[-1].step if ROUND in earlier.Tags()["scalars"] else 0

    def log_round(self, number: int, metrics: dict[str, float]) -> None:
        assert self.writer
        for name, value in (metrics | {ROUND: number}).items():
            self.writer.add_scalar(name, value, number)
        self.writer.flush()

    def finish(self, scores: dict[str, float], summary: dict[str, Any]) -> None:
        assert self.writer
        keys = {key: v if isinstance(v, int | float) else str(v) for key, v in self.settings.items()}
        self.writer.add_hparams(keys, scores, run_name=".", global_step=summary["selected_round"])

    def close(self) -> None:
        if self.writer:
            self.writer.close()
