"""The overlap theorem and its bound, kept up to date as each task is learnt.

With X_k = U_k S_k V_kᵀ and the step V_k M_k r_k of `_ridge.py`,

    D(s,t) = |X_s (w_t − w_s)|² = |U_s S_s Σ_{k=s+1..t} O(s,k) M_k r_k|²,
    √D(s,t) ≤ s_{s,1} Σ_k |O(s,k)| |M_k r_k|,          O(s,k) = V_sᵀ V_k.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ._svd import length, reciprocal, times


class Lesson(NamedTuple):
    """One task's SVD, and the step `coefficients @ directions` that learned it."""

    U: Float[Array, "row rank"]
    S: Float[Array, " rank"]
    exposed: Float[Array, ""]
    """The largest singular value that the memory may leave unprotected."""
    coefficients: Float[Array, " rank"]
    directions: Any


class Ledger(NamedTuple):
    """The theorem's terms for every task so far. Those to come are zero."""

    U: Float[Array, "task row rank"]
    S: Float[Array, "task rank"]
    exposed: Float[Array, " task"]
    drift: Float[Array, "task rank"]
    """Σ O(s,k) M_k r_k."""
    reach: Float[Array, " task"]
    """Σ |O(s,k)| |M_k r_k|."""

    @classmethod
    def empty(cls, count: int, rows: int, rank: int) -> Any:
        shapes = (count, rows, rank), (count, rank), count, (count, rank), count
        zeros: list[Any] = [np.zeros(shape, jnp.result_type(float)) for shape in shapes]
        return cls(*zeros)


@jax.jit
def record(
    ledger: Ledger, k: Any, products: list[Any], lesson: Lesson
) -> tuple[Ledger, Float[Array, "1 table task"]]:
    # V_sᵀ = S_s⁻¹ U_sᵀ X_s, so no earlier V need be stored.
    XV = jnp.concatenate(products).reshape(ledger.U.shape)
    O = reciprocal(ledger.S)[..., None] * times(ledger.U.mT, XV)
    cosines = jnp.minimum(jnp.linalg.svdvals(O)[:, 0], 1)
    drift = ledger.drift + times(O, lesson.coefficients)
    reach = ledger.reach + cosines * length(lesson.coefficients)
    change = times(ledger.U, (ledger.S * drift)[..., None])
    column = [(change**2).sum(axis=(1, 2)), (ledger.exposed * reach) ** 2, cosines]
    ledger = Ledger(
        ledger.U.at[k].set(lesson.U),
        ledger.S.at[k].set(lesson.S),
        ledger.exposed.at[k].set(lesson.exposed),
        drift,
        reach,
    )
    return ledger, jnp.stack(column)[None]
