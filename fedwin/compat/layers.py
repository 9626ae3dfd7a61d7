"""Released functions on layers that no longer do anything."""

from typing import TypeVar

Model = TypeVar("Model")


def fuse_relu(model: Model, image_size: int | tuple[int, int] = 224) -> Model:
    """Return the model as it is. Applying its ReLUs inside the kernels gained no time."""
    return model
