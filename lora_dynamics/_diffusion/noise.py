"""The noise of SGD, from a few of its own steps.

Let X be N times the change that one example makes. Its mean is the vector field, and in a
time dτ the real change has the covariance Cov(X) dτ/N. The difference of two samples of X
has no mean and twice that Cov(X), so the noise needs no integral.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._activations.activation import Activation
from .._experiment.rule import Lesson, Rule
from .._experiment.trees import stack
from .._ode.equations import descend, vector_field
from .._penalties.penalty import Anchored
from .._sgd.network import answer, gradient
from .._state.numbers import Numbers, adapter_reads_gram, summed

SAMPLES = 16


def normals_shape(state: Anchored, rule: Rule) -> tuple[int, int, int]:
    """For each task shown: a coordinate for each row, label noise, and a coin."""
    return 1 + (rule.replay is not None), state.layout.size + 2, SAMPLES


def weights_until(share: Array) -> Float[Array, " sample"]:
    """Each pair of samples has its turn, so that the variance grows with the `share`."""
    pair, second = jnp.asarray(np.divmod(np.arange(SAMPLES), 2), share.dtype)
    return (
        (1 - 2 * second) * jnp.clip(share * (SAMPLES / 2) - pair, 0, 1) / SAMPLES**0.5
    )


def fluctuation(
    state: Anchored,
    factor: Float[Array, "n n"],
    rule: Rule,
    g: Activation,
    normals: Float[Array, "shown n+2 sample"],
    weights: Float[Array, " sample"],
) -> Numbers:
    """With no mean, and the covariance of N times one step if the `weights` are whole."""

    def on(lesson: Lesson, chance: Array, normals: Array) -> Numbers:
        z, share = factor @ normals[:-2], root(chance / rule.batch_size)
        return _weighted_steps(state, rule, lesson, g, z, normals[-2], share * weights)

    if (p := rule.replay) is None:
        return on(rule.lesson, jnp.ones(()), normals[0])

    # A coin has no derivative. So each task adds its own noise, in proportion, and the
    # choice adds the variance of a coin along the difference of their means.
    toss = root(p * (1 - p)) * (weights @ normals[0, -1])

    def part(lesson: Lesson, chance: Array, normals: Array, sign: Array) -> Numbers:
        mean = vector_field(state, rule._replace(replay=None, lesson=lesson), g)
        choice = jax.tree.map(lambda x: sign * toss * x, mean)
        return summed(on(lesson, chance, normals), choice)

    each = stack(
        [(rule.lesson, 1 - p, normals[0], -1.0), (rule.replayed, p, normals[1], 1.0)]
    )
    return jax.tree.map(lambda x: x[0] + x[1], jax.lax.map(lambda x: part(*x), each))


def _weighted_steps(
    state: Anchored,
    rule: Rule,
    lesson: Lesson,
    g: Activation,
    z: Float[Array, "n sample"],
    label_noise: Float[Array, " sample"],
    weights: Float[Array, " sample"],
) -> Numbers:
    """Σ weight × X. Penalties and decays are the same in all samples, and so cancel."""
    rows, η = state.layout, rule.rates(state)
    teacher = g(lesson.teacher @ z[rows.teachers])
    labels = answer(lesson.v[:, None], teacher) + rule.noise * label_noise
    names = [*η.numbers, *["gram"] * adapter_reads_gram(state)]
    copies = jax.tree.map(
        lambda x: jnp.broadcast_to(x[..., None], (*x.shape, SAMPLES)), state
    )
    slopes, in_z = gradient(copies, names, z[rows.own], labels, lesson.head[:, None], g)

    # The rows take −push ξᵀ/√N. In a batch, each input's own square counts for less.
    push = η.rows[:, None] * jnp.pad(in_z, [(0, rows.size - len(in_z)), (0, 0)])
    half = (push * weights[None]) @ (push / (2 * rule.batch_size) - z).T
    slopes = jax.tree.map(lambda x: x @ weights, slopes)
    return summed(descend(state.gram, η, slopes), {"gram": half + half.T})


def root(x: Array) -> Array:
    """√x, with the slope 0 in place of an infinite one."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))
