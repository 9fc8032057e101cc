"""Stages as stacked arrays, so that one compiled loop runs them all."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._entries.entry import Entry, SetBeta
from .._state.order_parameters import OrderParameters
from .rule import Rule, rules_of
from .schedule import Schedule
from .stage import Stage
from .trees import kind_of, pick, stack

Student = TypeVar("Student")


class Timetable(NamedTuple):
    """A rule for each stage, and its entries, stacked with those of like stages."""

    rules: Rule
    entries: list[tuple[Entry, ...]]
    kind: Int[Array, " stage"]
    slot: Int[Array, " stage"]
    teachers: Float[Array, "rows basis"]

    def enter(
        self, stage: Array, student: Student, apply: Callable[[Student, Entry], Student]
    ) -> Student:
        """Apply the entries of stage number `stage`, which may be traced."""

        def run(stacked: tuple[Entry, ...], student: Student) -> Student:
            for entry in pick(stacked, self.slot[stage]):
                student = apply(student, entry)
            return student

        branches = [partial(run, stacked) for stacked in self.entries]
        return jax.lax.switch(self.kind[stage], branches, student)


def timetable_of(
    stages: Sequence[Stage],
    start: OrderParameters,
    teachers: Float[Array, "rows basis"],
) -> Timetable:
    kinds: dict[Any, list[tuple[Entry, ...]]] = {}
    places = []
    for stage in stages:
        entries, beta = stage.on_entry, stage.beta
        if isinstance(beta, Schedule):
            beta = beta.at(jnp.zeros(()), stage.duration)
        if beta is not None:
            entries += (SetBeta(beta),)
        kind = kind_of(entries)
        alike = kinds.setdefault(kind, [])
        places.append((list(kinds).index(kind), len(alike)))
        alike.append(entries)
    stacked = [stack(alike) for alike in kinds.values()]
    kind, slot = jnp.array(places).T
    return Timetable(rules_of(stages, start, teachers), stacked, kind, slot, teachers)
