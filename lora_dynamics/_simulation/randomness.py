"""Random numbers that depend on a key and a position alone.

The generator is Threefry-2x32 (Salmon et al. 2011), as in `jax.random`. On CPU, JAX
runs its rounds as a loop of passes over memory; written out, they fuse into one pass.
"""

from math import prod, sqrt
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

Key = UInt32[Array, "*batch 2"]

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def subkey(key: Key, first: Any, second: Any = 0) -> Key:
    """An independent key for each pair of 32-bit numbers."""
    words = (jnp.asarray(word).astype("uint32") for word in (first, second))
    return jnp.stack(_threefry(key[..., 0], key[..., 1], *words), axis=-1)


def bits(key: Key, *shape: int) -> UInt32[Array, "..."]:
    position = jnp.arange(prod(shape), dtype="uint32")
    x, y = _threefry(key[0], key[1], jnp.zeros_like(position), position)
    return (x ^ y).reshape(shape)


def normals(key: Key, *shape: int) -> Array:
    """Standard normals on 2²⁴ equally likely levels, which reach out to ±5.4.

    They are made in float32, which is several times faster than float64.
    """
    level = (bits(key, *shape) >> 8).astype("int32")
    uniform = (2 * level + (1 - 2**24)).astype("float32") * 2.0**-24
    return (sqrt(2) * jax.lax.erf_inv(uniform)).astype(float)


def _threefry(k0: Array, k1: Array, x: Array, y: Array) -> tuple[Array, Array]:
    keys = k0, k1, k0 ^ k1 ^ _PARITY
    x, y = x + k0, y + k1
    for group in range(1, 6):
        for shift in _ROTATIONS[(group - 1) % 2]:
            x += y
            y = ((y << shift) | (y >> (32 - shift))) ^ x
        x += keys[group % 3]
        y += keys[(group + 1) % 3] + group
    return x, y
