"""The model bundle: all that an unseen hospital needs. Loading one runs no code from it."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fedwin import __version__
from fedwin.configs.plan import Plan
from fedwin.data import Preprocessing, read_image
from fedwin.errors import UserError
from fedwin.files import check_format, write_atomically, write_json
from fedwin.methods import build_method, build_model, shared_weights
from fedwin.models.running import batches_of, logits_of, pick_device
from fedwin.results.bank import load_bank
from fedwin.results.tensors import Tensors, mismatch
from fedwin.tasks import Decision, build_task

FORMAT = 1
BANK = "/bank"  # no tensor of a model has such a name


def save_bundle(folder: Path, plan: Plan, weights: Tensors, bank: Tensor | None, decision: Decision) -> None:
    content = safetensors.torch.save(weights | ({} if bank is None else {BANK: bank}))
    settings = plan.to_dict()
    write_atomically(folder / "weights.safetensors", content)
    description = {
        "format": FORMAT,
        "classes": settings.pop("classes"),
        "architecture": settings,
        "preprocessing": dataclasses.asdict(Preprocessing.of(plan.data)),
        "decision": dataclasses.asdict(decision),
        "weights_sha256": hashlib.sha256(content).hexdigest(),
        "versions": {"fedwin": __version__, **{name: version(name) for name in ("torch", "timm", "flwr")}},
    }
    write_json(folder / "bundle.json", description)


@dataclass(frozen=True)
class Prediction:
    prediction: str
    probabilities: dict[str, float]


class Bundle:
    """A trained model in its unseen view. `targets` name plug-ins by import path: {"model": "pkg.Net"}."""

    def __init__(
        self, folder: str | Path, device: str = "auto", targets: dict[str, str] | None = None
    ) -> None:
        path = Path(folder) / "bundle.json"
        description, weights = _read(path)
        settings = description["architecture"] | {"classes": description["classes"]}
        self.plan = Plan.from_dict(settings, str(path), targets)
        self.preprocessing = Preprocessing.from_dict(description["preprocessing"])
        self.decision = Decision(**description["decision"])
        self.device = pick_device(device)
        self.task = build_task(self.plan)
        self.method = build_method(self.plan.method)
        self.model = build_model(self.plan, self.method)
        bank = weights.pop(BANK, None)
        if problem := mismatch(weights, shared_weights(self.model, self.method)):
            raise UserError(f"The weights in {folder} do not fit the architecture in {path.name}: {problem}.")
        self.model.load_state_dict(weights, strict=False)
        load_bank(self.model, bank)
        self.model.to(self.device)

    @property
    def classes(self) -> list[str]:
        return self.plan.classes

    def probabilities(self, images: np.ndarray, batch_size: int = 64) -> np.ndarray:
        """[N, classes] for decoded images, uint8 [N, S, S, 3]."""

        def batches() -> Any:
            return batches_of(images, np.arange(len(images)), self.device, batch_size)

        logits = logits_of(self.method.unseen_view(self.model, batches), batches())
        return self.task.probabilities(logits, self.decision)

    def predict_many(self, images: Sequence[Any], batch_size: int = 64) -> list[Prediction]:
        """Predict files, PIL images or arrays."""
        pixels = np.stack([read_image(image, self.preprocessing) for image in images])
        probabilities = self.probabilities(pixels, batch_size)
        return [
            Prediction(name, dict(zip(self.classes, row.tolist(), strict=True)))
            for name, row in zip(
                self.task.predictions(probabilities, self.decision), probabilities, strict=True
            )
        ]

    def predict(self, image: Any) -> Prediction:
        return self.predict_many([image])[0]


def _read(path: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    weights = path.with_name("weights.safetensors")
    try:
        description = json.loads(path.read_text(encoding="utf-8"))
        check_format(description.get("format"), FORMAT, path)
        content = weights.read_bytes()
    except OSError as error:
        raise UserError(
            f"{path.parent} is not a bundle: {error.filename}: {error.strerror}. Give RUN/model."
        ) from error
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is damaged: it is not JSON.") from error
    if hashlib.sha256(content).hexdigest() != description.get("weights_sha256"):
        raise UserError(
            f"{weights} is damaged: its hash is not the one in {path.name}. Copy the bundle again."
        )
    return description, safetensors.torch.load(content)
