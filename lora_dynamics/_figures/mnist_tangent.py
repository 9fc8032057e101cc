"""Forgetting on rotated MNIST in closed form, on a network's tangent features."""

from functools import cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import xarray
from matplotlib.figure import Figure

import lora_dynamics as ld

from ..plot import _style as style
from .recipe import Data, Recipe, panels
from .rotated_mnist import (
    MEMORIES,
    METHODS,
    SOURCE,
    against_memory,
    digits,
    mnist,
    outputs,
    plot_methods,
)

RIDGE = 0.1
ANGLES = [0, 20, 40, 60, 80]


@cache
def _tangent_tasks(quick: bool) -> list[tuple[Any, Any]]:
    """Odd against even for a linearised network: new images at each angle, then at 0°."""
    count, side, width = (12, 14, 16) if quick else (400, 28, 100)
    rows = np.random.default_rng(0).permutation(len(mnist())).reshape(10, -1)
    key = jax.random.key(0)
    network = eqx.nn.MLP(side**2, "scalar", width, 2, dtype=jnp.float32, key=key)
    features, targets = [], []
    for part, angle in zip(rows, [*ANGLES, 0], strict=False):
        x, labels = digits(part[:count], angle, side)
        features.append(np.asarray(ld.linear.tangent_features(network, x)))
        targets.append(2 * (labels % 2) - 1 - np.asarray(outputs(network, x)))
    # Only inner products matter. A root of the kernel has the same ones in far fewer
    # columns, which pays when the same tasks are solved many times.
    kernel = np.zeros((len(features), count, len(features), count))
    for s, t in zip(*np.tril_indices(len(features)), strict=True):
        kernel[s, :, t] = features[s] @ features[t].T
        kernel[t, :, s] = kernel[s, :, t].T
    # The kernel may be singular, which Cholesky's method refuses.
    values, vectors = np.linalg.eigh(kernel.reshape(len(features) * count, -1))
    root = vectors * np.sqrt(np.maximum(values, 0))
    return list(zip(np.split(root, len(features)), targets, strict=True))


def _overlap(quick: bool) -> Data:
    first, *turned, upright = _tangent_tasks(quick)
    others = [upright, *turned]
    pairs = [ld.linear.sequential_ridge([first, task], RIDGE) for task in others]
    spectra = [np.cos(ld.linear.principal_angles(first[0], X)) for X, _ in others]
    count = len(first[1])
    variables = {
        "cosine": (("angle", "index"), spectra),
        "forgetting": ("angle", [pair.forgetting[0, 1] / count for pair in pairs]),
        "bound": ("angle", [pair.bound[0, 1] / count for pair in pairs]),
    }
    coordinates = {"angle": ANGLES, "index": np.arange(1, count + 1)}
    return {"pairs": xarray.Dataset(variables, coordinates)}


def _draw_overlap(data: Data) -> Figure:
    pairs = data["pairs"]
    figure, (spectra, top, forgetting) = panels(1, 3)
    for i, angle in enumerate(pairs.angle.values):
        look = {"color": style.colour(i), "linestyle": style.dash(i)}
        spectra.plot(pairs["index"], pairs.cosine[i], label=f"{angle}°", **look)
    spectra.set(xlabel="principal angle, in order", ylabel="its cosine", xscale="log")
    spectra.legend(title="rotation", frameon=False, fontsize="small")
    top.plot(pairs.angle, pairs.cosine[:, 0], "ko-")
    top.set(xlabel="rotation (degrees)", ylabel="largest cosine, $|O|$")
    forgetting.plot(pairs.angle, pairs.forgetting, "ko-")
    forgetting.set(xlabel="rotation (degrees)", ylabel="forgetting per image", ylim=0)
    return figure


def _forgetting(quick: bool) -> Data:
    memories = [0, 4] if quick else MEMORIES
    tasks = _tangent_tasks(quick)[:-1]

    def measure(method: Any, memory: int, seed: int) -> list[float]:
        result = ld.linear.sequential_ridge(
            tasks, RIDGE, memory=memory, method=method, seed=seed
        )
        tables = np.array([result.forgetting, result.bound]) / len(tasks[0][1])
        cosines = np.asarray(result.overlap)[np.triu_indices(len(tasks), 1)]
        return [*tables[:, :-1, -1].mean(axis=1), cosines.mean()]

    values = np.array(against_memory(measure, memories, 0)).transpose(2, 0, 1)
    variables = {
        name: (("method", "memory"), table)
        for name, table in zip(("forgetting", "bound", "overlap"), values, strict=True)
    }
    coordinates = {"method": list(METHODS), "memory": memories}
    return {"grid": xarray.Dataset(variables, coordinates)}


def _draw_forgetting(data: Data) -> Figure:
    figure, (left, right) = panels(1, 2)
    plot_methods(left, data["grid"].forgetting, "forgetting per image")
    plot_methods(right, data["grid"].overlap, "mean $|O|$ after projection")
    left.set_ylim(0)
    return figure


FIGURES = {
    "mnist-overlap": Recipe(SOURCE, "two rotations of MNIST", _overlap, _draw_overlap),
    "mnist-forgetting": Recipe(
        SOURCE, "five rotations, tangent features", _forgetting, _draw_forgetting
    ),
}
