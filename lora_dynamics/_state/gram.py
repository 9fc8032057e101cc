"""Gram matrices: checking them, factoring them and drawing them."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .. import _checks as checks

# Overlaps copied from a printout, with six decimals, must still pass.
_ROUNDING = 1e-6


def require_gram(name: str, gram: Float[Array, "n n"]) -> None:
    if checks.is_traced(gram):
        return
    values = np.asarray(gram)
    tolerance = _ROUNDING * len(values) * max(1, np.abs(values).max())
    if (asymmetry := np.abs(values - values.T).max()) > tolerance:
        raise ValueError(
            f"{name} must be symmetric, as a Gram matrix is, but it differs from its "
            f"transpose by {asymmetry:.3g}."
        )
    if (smallest := np.linalg.eigvalsh(values)[0]) < -tolerance:
        raise ValueError(
            f"{name} must be a Gram matrix (positive semidefinite), but it has the "
            f"eigenvalue {smallest:.3g}: no set of vectors has these overlaps."
        )


def lower_factor(gram: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The Cholesky factor of a matrix that may be singular; NaN if it has none.

    A row in the span of earlier ones opens no direction. Its square root has infinite
    slope there, and is given slope zero so that other derivatives stay finite.
    """
    negligible = 4 * jnp.finfo(gram.dtype).eps * jnp.diag(gram)

    def eliminate(rest: Array, i: Array) -> tuple[Array, Array]:
        opens = rest[i, i] > negligible[i]
        column = rest[i] / jnp.sqrt(jnp.where(opens, rest[i, i], 1))
        column = jnp.where(opens & (jnp.arange(len(gram)) >= i), column, 0)
        return rest - jnp.outer(column, column), column

    rest, columns = jax.lax.scan(eliminate, jnp.asarray(gram), jnp.arange(len(gram)))
    tolerance = _ROUNDING * len(gram) ** 2 * jnp.maximum(1, jnp.abs(gram).max())
    return jnp.where(jnp.abs(rest).max() <= tolerance, columns.T, jnp.nan)


_TRIES = 7


def gaussian_rows(
    key: PRNGKeyArray, count: int, known: int, N: Array
) -> Float[Array, "count known+count"]:
    """`count` standard normal vectors of dimension N, at a cost free of N.

    The coordinates are in a basis of `known` given directions, and then the one new
    direction that each vector opens (Bartlett's decomposition). A row does not depend
    on how many follow it.
    """
    width = known + count
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count))
    normals = jax.vmap(lambda key: jax.random.normal(key, (3 * _TRIES + width,)))(keys)
    spare, coordinates = jnp.split(normals, [3 * _TRIES], axis=1)
    opened = known + np.arange(count, dtype=normals.dtype)
    lengths = jnp.sqrt(chi_squared(spare.T.reshape(3, _TRIES, count), N - opened))
    return jnp.tril(coordinates, known - 1) + lengths[:, None] * jnp.eye(
        count, width, known
    )


def chi_squared(normals: Float[Array, "3 tries n"], dof: Array) -> Float[Array, " n"]:
    """χ² variates with `dof` ≥ 2, by the method of Marsaglia and Tsang (2000).

    `jax.random.chisquare` loops until it accepts, which is slow to compile and to run.
    Here the tries are made at once; all seven fail with probability below 1e-9.
    """
    x, first, second = normals
    log_uniform = -(first**2 + second**2) / 2
    d = dof[None] / 2 - 1 / 3
    v = (1 + x / jnp.sqrt(9 * d)) ** 3
    accepted = log_uniform < x**2 / 2 + d * (1 - v + jnp.log(jnp.maximum(v, 1e-30)))
    chosen = jnp.ones_like(dof)
    for candidate, accept in zip(v, accepted, strict=True):
        chosen = jnp.where(accept, candidate, chosen)
    return 2 * d[0] * chosen
