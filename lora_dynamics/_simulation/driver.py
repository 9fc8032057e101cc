"""The runs through a sequence of stages, in calls short enough to interrupt."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from .._experiment.protocol import Protocol, pick
from .._experiment.stage import Stage
from .._experiment.times import Clock
from .._integrals.activation import Activation
from .engine import Engine, Weights
from .randomness import Key, subkey
from .training import enter, train

MAX_STEPS = 2**34
"""The most steps in one stage; its blocks are numbered by 32 bits."""

# Entries of W, summed over the steps of one call: a few tenths of a second on a CPU.
_WORK_PER_CALL = 2**26

_stage_keys = jax.jit(jax.vmap(subkey, in_axes=(0, None)))


class Leg(NamedTuple):
    """One stage: its engine, and the steps after which to look, the last included."""

    engine: Engine
    stops: Sequence[int]


def legs_of(
    stages: Sequence[Stage], clock: Clock, engines: Sequence[Engine]
) -> list[Leg]:
    """A stop at the step nearest to each save time, and one at the end of each stage."""
    fraction, saved_in = np.asarray(clock.fraction, float), np.asarray(clock.stage)
    legs = []
    for index, stage in enumerate(stages):
        engine = engines[stage.task]
        steps = float(stage.duration) * float(engine.N)
        # The nudge settles ties, which rounding in the fraction would settle at random.
        stops = np.append(fraction[saved_in == index], 1) * steps * (1 + 1e-13)
        legs.append(Leg(engine, np.rint(stops).astype(np.int64).tolist()))
    return legs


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
    blocks_per_call = max(1, _WORK_PER_CALL // (weights.W.size * legs[0].engine.block))
    for stage, (engine, stops) in enumerate(legs):
        own_keys, rule = jax.device_put((_stage_keys(keys, stage), pick(rules, stage)))
        weights = seen = enter(weights, own_keys, protocol, stage, engine)
        done = 0
        for stop in stops:
            blocks, rest = divmod(stop, engine.block)
            while done < blocks:
                count = min(blocks - done, blocks_per_call)
                span = np.uint32(done), np.int32(count * engine.block)
                weights = train(weights, own_keys, *span, rule, engine, g)
                weights.W.block_until_ready()
                report(count * engine.block)
                done += count
            seen = weights
            if rest:
                span = np.uint32(done), np.int32(rest)
                seen = train(weights, own_keys, *span, rule, engine, g)
            yield seen
        weights = seen
        report(stops[-1] % engine.block)
