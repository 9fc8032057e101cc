"""Consolidation's anchors: a frozen copy of the student's rows, for one stage."""

import jax.numpy as jnp
import numpy as np

from .._state.order_parameters import OrderParameters


class Anchored(OrderParameters):
    """A state whose rows are W = [J; A; anchors; teachers]."""

    @property
    def rank(self) -> int:
        return self.D.shape[-1]


def with_anchors(state: OrderParameters) -> Anchored:
    own, identity = state.K + state.rank, jnp.eye(len(state.gram))
    P = jnp.concatenate([identity[:own], state.student, identity[own:]])
    return Anchored(
        P @ state.gram @ P.T, state.D, state.h, state.v, state.beta, state.plastic
    )


def without_anchors(state: OrderParameters) -> OrderParameters:
    own = state.K + state.rank
    kept = np.delete(np.arange(len(state.gram)), slice(own, own + state.K))
    gram = state.gram[np.ix_(kept, kept)]
    return OrderParameters(gram, state.D, state.h, state.v, state.beta, state.plastic)
