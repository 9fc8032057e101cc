"""Accuracy on rotated MNIST, for a network that SGD trains under OGD or PCA-OGD."""

from functools import cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import lora_dynamics as ld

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


def _accuracy(quick: bool) -> Data:
    memories, seeds = ([0, 4], [0]) if quick else (MEMORIES, [0, 1])
    count, side, width, epochs = (32, 7, 4, 2) if quick else (800, 14, 32, 10)
    angles, held_out = [0, 10, 20, 30, 40], 100 if quick else 1000

    @cache
    def split(seed: int) -> list[Any]:
        """For each angle, training images of its own, and the same test images."""
        rows = np.random.default_rng(seed).permutation(len(mnist()))
        return [
            [
                digits(part, angle, side)
                for part in (rows[k * count :][:count], rows[-held_out:])
            ]
            for k, angle in enumerate(angles)
        ]

    @cache  # One optimizer for all seeds compiles once.
    def optimizer(method: str, memory: int) -> Any:
        projection = getattr(ld.linear, method)(memory, tasks=len(angles) - 1)
        return optax.chain(projection, optax.sgd(0.02), projection)

    def measure(method: str, memory: int, seed: int) -> float:
        key, rng = jax.random.key(seed), np.random.default_rng(seed)
        network = eqx.nn.MLP(side**2, 10, width, 2, dtype=jnp.float32, key=key)
        network, rule = _with_he_scale(network), optimizer(method, memory)
        state = rule.init(eqx.filter(network, eqx.is_inexact_array))
        for k, ((x, labels), _) in enumerate(split(seed)):
            batches = np.reshape(
                [rng.permutation(count) for _ in range(epochs)], (-1, 32)
            )
            network = _train(network, rule, state, x, labels, batches)
            if memory and k < len(angles) - 1:
                features = ld.linear.tangent_features(network, x, output=labels)
                state = ld.linear.remember(state, features)
        correct = [
            np.argmax(np.asarray(outputs(network, x)), axis=1) == labels
            for _, (x, labels) in split(seed)
        ]
        return np.mean(correct).item()

    values = [against_memory(measure, memories, seed) for seed in seeds]
    coordinates = {"seed": seeds, "method": list(METHODS), "memory": memories}
    return {"grid": xarray.Dataset({"accuracy": ([*coordinates], values)}, coordinates)}


def _with_he_scale(network: Any) -> Any:
    """Weights of variance 2/fan-in, as ReLU wants; equinox draws them at 1/(3 fan-in)."""
    return jax.tree.map(
        lambda x: x * 6**0.5 if eqx.is_array(x) and x.ndim == 2 else x, network
    )


@eqx.filter_jit
def _train(
    network: Any, rule: Any, state: Any, x: Any, labels: Any, batches: Any
) -> Any:
    weights, rest = eqx.partition(network, eqx.is_inexact_array)

    def loss(weights: Any, batch: Any) -> Any:
        logits = jax.vmap(eqx.combine(weights, rest))(x[batch])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels[batch])
        return losses.mean()

    def step(weights: Any, batch: Any) -> tuple[Any, None]:
        # Plain SGD leaves the state as it is.
        updates, _ = rule.update(jax.grad(loss)(weights, batch), state)
        return optax.apply_updates(weights, updates), None

    return eqx.combine(jax.lax.scan(step, weights, batches)[0], rest)


def _draw_accuracy(data: Data) -> Figure:
    figure, ax = panels(1, 1)
    plot_methods(ax, data["grid"].accuracy, "final test accuracy, all angles")
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


FIGURES = {
    "mnist-accuracy": Recipe(
        SOURCE, "five rotations, by SGD", _accuracy, _draw_accuracy
    )
}
