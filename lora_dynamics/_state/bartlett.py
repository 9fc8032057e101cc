"""Gaussian vectors of dimension N, drawn at a cost free of N.

Each vector gets normal coordinates along the directions that are open already, and one
more, √χ², along the direction that it opens itself: Bartlett's decomposition.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

_TRIES = 7
_PER_LENGTH = 3 * _TRIES


def normals(key: PRNGKeyArray, count: int) -> Float[Array, " count"]:
    """Standard normals. Asking for more leaves the first ones as they were."""
    with jax.threefry_partitionable(True):
        return jax.random.normal(key, (count,))


def normals_needed(count: int, known: int) -> int:
    return count * (_PER_LENGTH + known) + count * (count - 1) // 2


def gaussian_rows(
    pool: Float[Array, " normals"], count: int, known: int, N: Array
) -> Float[Array, "count known+count"]:
    """`count` standard normal vectors, after `known` directions, from a pool of normals.

    A row does not depend on how many follow it.
    """
    first = np.array([normals_needed(row, known) for row in range(count)])
    spare = pool[first[None] + np.arange(_PER_LENGTH)[:, None]].reshape(
        3, _TRIES, count
    )
    lengths = jnp.sqrt(chi_squared(spare, N - known - jnp.arange(count, dtype=float)))
    places = first[:, None] + _PER_LENGTH + np.arange(known + count)[None]
    coordinates = jnp.tril(pool[np.tril(places, known - 1)], known - 1)
    return coordinates + lengths[:, None] * jnp.eye(count, known + count, known)


def chi_squared(pool: Float[Array, "3 tries n"], dof: Array) -> Float[Array, " n"]:
    """χ² variates with `dof` ≥ 2, by the method of Marsaglia and Tsang (2000).

    `jax.random.chisquare` loops until it accepts, which is slow to compile and to run.
    Here the tries are made at once; all seven fail with probability below 1e-9.
    """
    x, first, second = pool
    log_uniform = -(first**2 + second**2) / 2
    d = dof[None] / 2 - 1 / 3
    v = (1 + x / jnp.sqrt(9 * d)) ** 3
    accepted = (v > 0) & (log_uniform < x**2 / 2 + d * (1 - v + jnp.log(jnp.abs(v))))
    chosen = jnp.ones_like(dof)
    for candidate, accept in zip(v, accepted, strict=True):
        chosen = jnp.where(accept, candidate, chosen)
    return 2 * d[0] * chosen
