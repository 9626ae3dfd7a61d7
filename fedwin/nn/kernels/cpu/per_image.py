"""WIN and instance norm: an image gets its second sweep while the first has left it in the cache."""

from numpy import ndarray

from fedwin.nn.kernels.cpu.lanes import kernel
from fedwin.nn.kernels.cpu.sweeps import apply, differentiate_input, differentiate_statistics, measure


@kernel
def normalise_each(
    start: int,
    stop: int,
    x: ndarray,
    region: ndarray,
    area: int,
    share: ndarray,
    moments: ndarray,
    used: ndarray,
    eps: float,
    weight: ndarray,
    bias: ndarray,
    y: ndarray,
) -> None:
    """WIN or instance norm: an image gets its second sweep while the first has left it in the cache."""
    for i in range(start, stop):
        measure(i, i + 1, x, region, area, share, moments)
        for c in range(len(weight)):
            used[i, 0, c], used[i, 1, c] = moments[i, 0, c], moments[i, 1, c]
            used[i, 2, c], used[i, 3, c] = weight[c], bias[c]
        apply(i, i + 1, x, used, eps, y)


@kernel
def differentiate_each(
    start: int,
    stop: int,
    x: ndarray,
    region: ndarray,
    area: int,
    share: ndarray,
    moments: ndarray,
    used: ndarray,
    eps: float,
    dy: ndarray,
    d_used: ndarray,
    dx: ndarray,
) -> None:
    """The backward pass of `normalise_each`, likewise image by image."""
    for i in range(start, stop):
        differentiate_statistics(i, i + 1, x, used, eps, dy, d_used)
        differentiate_input(i, i + 1, x, region, area, share, moments, used, eps, dy, d_used, dx)
