"""Σ_ab c_a c_b I4(i, j, a, b) for erf: nearly all of the cost of a solve.

The factor g'(u_i) g'(u_j) is a Gaussian. It turns the covariance C of the other fields
into C − xxᵀ − yyᵀ, so each pair (i, j) costs one arcsine for each a ≤ b. The pairs lie
along the last axis of every array here, which is the one that XLA vectorises.
"""

from math import ceil, pi

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .activation import diagonal, pair_index
from .arcsine import arcsine

_LANES = 8
# Bounds the memory of the derivative, which holds one number for each (a, b, pair).
_ARCSINES_PER_BLOCK = 2**21
# On CPU, XLA shares a larger loop between threads, which costs more than it saves.
_ARCSINES_PER_LOOP = 2**10


def erf_diffusion(
    C: Float[Array, "n n"], c: Float[Array, " n"], noise: Array, K: int
) -> Float[Array, "K K"]:
    def block(pairs: Array) -> Array:
        i, j = pairs
        d = 1 + diagonal(C)
        C_ij = _take(C.ravel(), i * len(C) + j)[None]
        C_i, C_j = _take(C.T, i).T, _take(C.T, j).T
        d_i, d_j = _take(d, i)[None], _take(d, j)[None]
        Λ4 = d_i * d_j - C_ij**2
        x = C_i * _rsqrt(d_i)
        y = (C_j * d_i - C_i * C_ij) * _rsqrt(d_i * Λ4)
        s = _rsqrt(d[:, None] - x * x - y * y)
        squared_error = 2 / pi * _arcsine_sum(C, c, x * s, y * s, s) + noise**2
        return 2 / pi * squared_error / jnp.sqrt(Λ4[0])

    pairs = np.stack(np.triu_indices(K), axis=1)
    blocks = _split(pairs, _ARCSINES_PER_BLOCK // C.size, _LANES).swapaxes(1, 2)
    if len(blocks) == 1:
        values = block(blocks[0])
    else:
        values = jax.lax.map(jax.checkpoint(block), blocks).ravel()  # pyright: ignore[reportPrivateImportUsage]
    return _take(values, pair_index(K))


@jax.custom_jvp
def _arcsine_sum(
    C: Float[Array, "n n"],
    c: Float[Array, " n"],
    x: Float[Array, "n pairs"],
    y: Float[Array, "n pairs"],
    s: Float[Array, "n pairs"],
) -> Float[Array, " pairs"]:
    """Σ_ab c_a c_b asin(C_ab s_a s_b − x_a x_b − y_a y_b)."""
    n, pairs = s.shape
    triangle = np.stack(np.triu_indices(n), axis=1)
    table = np.column_stack([triangle, 2 - (triangle[:, 0] == triangle[:, 1])])
    rows_per_loop = max(n, _ARCSINES_PER_LOOP // pairs)
    a, b, copies = np.moveaxis(_split(table, rows_per_loop), -1, 0)

    # The loop also keeps XLA from recomputing x, y and s for every arcsine.
    def add(total: Array, chunk: tuple[Array, ...]) -> tuple[Array, None]:
        a, b, C_ab, weights = chunk
        ρ = (
            C_ab[:, None] * _take(s, a) * _take(s, b)
            - _take(x, a) * _take(x, b)
            - _take(y, a) * _take(y, b)
        )
        return total + weights @ arcsine(ρ), None

    weights = _take(c, a) * _take(c, b) * copies.astype(c.dtype)
    chunks = (a, b, _take(C.ravel(), a * n + b), weights)
    return jax.lax.scan(add, jnp.zeros(pairs, s.dtype), chunks)[0]


@_arcsine_sum.defjvp
def _arcsine_sum_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Sums over a first. Left to JAX, reverse mode would scatter every arcsine."""
    C, c, x, y, s = primals
    dC, dc, dx, dy, ds = tangents

    def add(sums: tuple[Array, ...], row: tuple[Array, ...]) -> tuple[tuple, Array]:
        C_a, c_a, x_a, y_a, s_a = row
        Cs_a = jnp.outer(C_a, s_a)
        ρ = Cs_a * s - x_a[None] * x - y_a[None] * y
        slope = c_a * _rsqrt(1 - ρ * ρ)
        terms = (c_a * arcsine(ρ), slope * x_a[None], slope * y_a[None], slope * Cs_a)
        return tuple(map(jnp.add, sums, terms)), slope * s_a[None] * s * c[:, None]

    zeros = (jnp.zeros_like(s),) * 4
    (by_c, by_x, by_y, by_s), by_C = jax.lax.scan(add, zeros, primals)
    one_side = dc @ by_c + c @ (by_s * ds - by_x * dx - by_y * dy)
    return c @ by_c, dC.ravel() @ by_C.reshape(C.size, -1) + 2 * one_side


def _rsqrt(q: Array) -> Array:
    """1/√q, in a form that XLA does not turn into its own, slower, rsqrt."""
    return jnp.sqrt(q) / q


def _split(table: np.ndarray, most: int, multiple: int = 1) -> np.ndarray:
    """Cut `table` into equal chunks of about `most` rows or fewer, padded with zeros."""
    chunks = ceil(len(table) / most)
    size = multiple * ceil(len(table) / chunks / multiple)
    padded = np.pad(table, [(0, chunks * size - len(table)), (0, 0)])
    return padded.reshape(chunks, size, -1).astype(np.int32)


def _take(array: Array, index: Array | np.ndarray) -> Array:
    """`array[index]` without the bounds handling, which stops vectorisation."""
    return (
        jnp.asarray(array)
        .at[index]
        .get(mode="promise_in_bounds", wrap_negative_indices=False)
    )
