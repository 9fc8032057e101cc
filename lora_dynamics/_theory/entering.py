"""What the entries of a stage do to the order parameters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._experiment.entries import Entry
from .._experiment.protocol import Protocol
from .._state.bartlett import gaussian_rows, normals, normals_needed
from .._state.draw import seed_key
from .._state.order_parameters import OrderParameters, mix_rows


class Chance(NamedTuple):
    """What decides the overlaps of new rows, unless their entry says otherwise."""

    N: Array
    seed: Array
    first_stage: int
    """The place in the experiment of the protocol's first stage."""


def enter(
    state: OrderParameters, protocol: Protocol, stage: Array, chance: Chance
) -> OrderParameters:
    def apply(carry: tuple[OrderParameters, Array], entry: Entry) -> tuple:
        state, place = carry
        mix, fresh, updates, drawn = entry.change(state)
        if mix is not None:
            state = mix_rows(state, mix, first=0)
        if fresh is not None and drawn is not None:
            N, seed, first = chance._replace(**drawn)
            key = jax.random.fold_in(seed_key(seed), first + stage)
            state = _with_drawn_A(state, fresh, jax.random.fold_in(key, place), N)
        elif fresh is not None:
            variances = jnp.pad(fresh**2, (0, state.v.size))
            state = state.replace(gram=state.gram + jnp.diag(variances))
        return state.replace(**updates), place + 1

    return protocol.enter(stage, (state, jnp.zeros((), "uint32")), apply)[0]


def _with_drawn_A(
    state: OrderParameters, lengths: Array, key: Array, N: Array
) -> OrderParameters:
    """A, which is zero, becomes rows of these `lengths` in random directions."""
    G, K, rank = state.gram, state.K, state.rank
    # With the teachers first, the overlaps with them do not depend on J.
    others = np.r_[K + rank : len(G), :K]
    rows = gaussian_rows(
        normals(key, normals_needed(rank, len(others))), rank, len(others), N
    )
    rows *= (lengths[K:] / jnp.linalg.norm(rows, axis=1))[:, None]

    # The rows may depend on each other, and the solver's error may be all that parts them.
    known = G[np.ix_(others, others)]
    padding = 1e-3 * jnp.diag(known) + 1e-7 * (1 + jnp.trace(known))
    factor = jnp.linalg.cholesky(known + jnp.diag(padding))
    basis = jax.scipy.linalg.solve_triangular(factor, G[others], lower=True)

    A = slice(K, K + rank)
    half = jnp.zeros_like(G).at[A].set(rows[:, : len(others)] @ basis)
    return state.replace(gram=(G + half + half.T).at[A, A].set(rows @ rows.T))
