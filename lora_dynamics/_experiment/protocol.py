"""Stages as stacked arrays, so that one compiled loop runs them all."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .entries import Entry, SetBeta
from .stage import Stage

Student = TypeVar("Student")


class Lesson(NamedTuple):
    """One task, as the student meets it."""

    head: Float[Array, " task"]
    """One-hot: which of the student's heads answers."""
    teacher: Float[Array, "M basis"]
    """The teacher's rows, as combinations of the basis rows."""
    v: Float[Array, " M"]


class Rule(NamedTuple):
    """All that an SGD step, or its average, needs to know of a stage."""

    lesson: Lesson
    duration: Array
    eta_J: Array
    eta_h: Array
    eta_A: Array
    eta_D: Array
    noise: Array
    weight_decay: Array


class Protocol(NamedTuple):
    """A rule for each stage, and its entries, stacked with those of like stages."""

    rules: Rule
    entries: list[tuple[Entry, ...]]
    kind: Int[Array, " stage"]
    slot: Int[Array, " stage"]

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


def lessons(teachers: Float[Array, "rows basis"], v: Float[Array, "task M"]) -> Lesson:
    """The lessons of all tasks, stacked."""
    rows = teachers.reshape(*v.shape, teachers.shape[1])
    return Lesson(jnp.eye(len(v)), rows, jnp.asarray(v))


def protocol_of(stages: Sequence[Stage], every_lesson: Lesson) -> Protocol:
    shown = pick(every_lesson, np.array([stage.task for stage in stages]))
    columns = (
        jnp.stack([getattr(stage, name) for stage in stages])
        for name in Rule._fields[1:]
    )
    kinds: dict[Any, list[tuple[Entry, ...]]] = {}
    places = []
    for stage in stages:
        entries = stage.on_entry
        if stage.beta is not None:
            entries += (SetBeta(stage.beta),)
        kind = jax.tree.structure(entries)
        alike = kinds.setdefault(kind, [])
        places.append((list(kinds).index(kind), len(alike)))
        alike.append(entries)
    stacked = [stack(alike) for alike in kinds.values()]
    return Protocol(Rule(shown, *columns), stacked, *jnp.array(places).T)


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def pick(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)
