"""The runs through a sequence of stages, in calls short enough to interrupt."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from .._experiment.protocol import Protocol
from .._experiment.rule import Rule
from .._experiment.stage import Stage
from .._experiment.times import Clock
from .._experiment.trees import pick
from .._integrals.activation import Activation
from .anchors import with_anchors, without_anchors
from .engine import Engine, Weights
from .randomness import Key, subkey
from .training import enter, train

MAX_STEPS = 2**34
"""The most steps in one stage; its blocks are numbered by 32 bits."""

# Entries of W, summed over the steps of one call: a few tenths of a second on a CPU.
_WORK_PER_CALL = 2**26

_stage_keys = jax.jit(jax.vmap(subkey, in_axes=(0, None)))


class Leg(NamedTuple):
    """One stage: its engines, and the steps after which to look, the last included."""

    stage: Stage
    engine: Engine
    replayed: Engine | None
    stops: Sequence[int]
    fractions: Sequence[float]
    """How much of the stage has passed at each stop."""


def legs_of(
    stages: Sequence[Stage], clock: Clock, engines: Sequence[Engine]
) -> list[Leg]:
    """A stop at the step nearest to each save time, and one at the end of each stage."""
    saved_in = np.asarray(clock.last)
    fraction = np.where(clock.over, 1, np.asarray(clock.fraction, float))
    legs = []
    for index, stage in enumerate(stages):
        engine = fitted(engines[stage.task], stage)
        replayed = (
            None if stage.replay is None else fitted(engines[stage.replay_task], stage)
        )
        steps = float(stage.duration) * float(engine.N)
        asked = np.append(fraction[saved_in == index], 1)
        # The nudge settles ties, which rounding in the fraction would settle at random.
        stops = np.rint(asked * steps * (1 + 1e-13)).astype(np.int64)
        # A schedule of β runs its course even in a stage too short for a step.
        passed = stops / stops[-1] if stops[-1] else asked
        legs.append(Leg(stage, engine, replayed, stops.tolist(), passed.tolist()))
    return legs


def fitted(engine: Engine, stage: Stage) -> Engine:
    """`engine` with blocks of about its usual number of inputs, in whole mini-batches."""
    size = 1 if stage.batch_size is None else int(stage.batch_size)
    # The pull depends on the rows, which are up to date only between blocks.
    steps = max(1, engine.steps // size) if stage.consolidation is None else 1
    return dataclasses.replace(engine, steps=steps, batch_size=size)


def follow(
    weights: Weights,
    keys: Key,
    protocol: Protocol,
    legs: Sequence[Leg],
    g: Activation,
    report: Callable[[int], object],
) -> Iterator[Weights]:
    """The weights at each stop of each stage. `report` hears of the steps as they pass.

    Blocks are counted from the start of the stage. A stop inside one is reached by a
    side trip that is then dropped, so the stops have no effect on the runs.
    """
    rules = jax.device_get(protocol.rules)
    for index, (stage, engine, replayed, stops, fractions) in enumerate(legs):
        own_keys, rule = jax.device_put((_stage_keys(keys, index), pick(rules, index)))
        weights = seen = enter(weights, own_keys, protocol, index, engine)
        if stage.consolidation is None:
            rule = rule._replace(consolidation=None)
        else:
            weights = with_anchors(weights, engine)
        steps = partial(train, rule=rule, engine=engine, g=g, replayed=replayed)
        blocks_per_call = max(
            1, _WORK_PER_CALL // (weights.W.size * max(engine.block, 8))
        )
        done = 0
        for stop, fraction in zip(stops, fractions, strict=True):
            blocks, rest = divmod(stop, engine.steps)
            while done < blocks:
                count = min(blocks - done, blocks_per_call)
                weights = steps(
                    weights, own_keys, np.uint32(done), np.int32(count * engine.steps)
                )
                weights.W.block_until_ready()
                report(count * engine.steps)
                done += count
            seen = (
                steps(weights, own_keys, np.uint32(done), np.int32(rest))
                if rest
                else weights
            )
            if rule.consolidation is not None:
                seen = without_anchors(seen, engine)
            if rule.beta_shift is not None:
                seen = _with_scheduled_beta(seen, rule, fraction)
            yield seen
        weights = seen
        report(stops[-1] % engine.steps)


@jax.jit
def _with_scheduled_beta(weights: Weights, rule: Rule, fraction: float) -> Weights:
    return weights._replace(beta=weights.beta + rule.at(fraction).beta_shift)  # pyright: ignore[reportArgumentType, reportOperatorIssue]
