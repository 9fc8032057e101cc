"""Pytrees with a leading axis."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def pick(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def kind_of(tree: Any) -> Hashable:
    """Equal for trees that differ only in their numbers, and so can be stacked."""
    return jax.tree.structure(tree), *map(jnp.shape, jax.tree.leaves(tree))


def by_kind(groups: Sequence[Sequence[Any]]) -> list[tuple[Array, Any]]:
    """Each kind among the members of `groups`, stacked, and 1 for each group that has it.

    A group that lacks a kind gets a copy of another's.
    """
    members: dict[Hashable, dict[int, Any]] = {}
    for place, group in enumerate(groups):
        kinds = list(map(kind_of, group))
        for index, (kind, member) in enumerate(zip(kinds, group, strict=True)):
            members.setdefault((kind, kinds[:index].count(kind)), {})[place] = member
    places = range(len(groups))
    return [
        (
            jnp.array([place in own for place in places], float),
            stack([own.get(place, own[min(own)]) for place in places]),
        )
        for own in members.values()
    ]
