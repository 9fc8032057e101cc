"""Trials of invalid input: a valid call, with one argument spoilt."""

import itertools
import re
import tempfile
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from judge import heard, require, require_clear, require_own
from models import SMALL, lora_keywords, weights
from valid import batch, run_command

import lora_dynamics as ld

CLEAR = "clear error"
NAN, INF = float("nan"), float("inf")


def endless():
    """As good as endless, but safe to try."""
    yield from itertools.repeat(1.0, 2 * 10**7)
    raise AssertionError("an endless iterator was read on and on")


class Fresh(partial):
    """A value that must be made anew for each trial."""


JUNK = [object(), "many", b"1", 1j, {"a": 1}, [[1, 2], [3]], [None], ["a"], Ellipsis]
NOT_FINITE = [NAN, INF, -INF, np.float32("nan"), jnp.array(INF), 10**400]
ARRAY = [*JUNK, *NOT_FINITE, True, [], {1.5}, np.ones((7, 1, 2, 1)), [[NAN]], [INF]]
REAL = [*ARRAY, [1.0, 2.0], np.ones(1), np.ma.masked, np.datetime64("2020")]
SCALE = [*REAL, -1, -1e-300, -1e300]
BAD_FUNCTIONS = [
    *(lambda: 1.0, lambda t: "a", lambda t: jnp.ones(2), lambda t: None, np.sin, float),
    *(lambda t: 1 if t < 1 else 0, lambda t: t * NAN, lambda t: t[3], lambda t: t.no),
]
RATE = [*SCALE, *BAD_FUNCTIONS, lambda t: -1 - t, ld.Curve([1, -1])]
SHARE = [*SCALE, 1 + 1e-9, 2]
WHOLE = [*SCALE, 0.5, 2.5]
INDEX = [*JUNK, NAN, INF, True, 1.0, 2.5, [1], -1, np.array([1, 2]), -(10**400)]
BOUNDED = [*INDEX, 10**9, 10**30, 10**400]
SIZE = [*BOUNDED, 0, None]
CHOICE = [*JUNK, NAN, 2, "", "LORA", np.array([1, 2]), ["lora"]]
THING = [*JUNK, 3, NAN, np.ones(2), ld.Stage, ld.Curve([1])]
LIST = [*JUNK[:4], 3, NAN, True, np.array(1), [None], [[1, 2], [3]], Fresh(endless)]
TIMES = [*ARRAY, 1.0, [-1], [1, 0], [0, 1e300], [[0, 1]], range(10**12)]
ACCURACY = {
    "rtol": [*SCALE, 0, 1e-30, 1],
    "atol": [*SCALE, 0],
    "max_steps": SIZE,
}
RATES = {f"eta_{name}": [*RATE, None] for name in "JhAD"}
DRAW = {"N": [*WHOLE, 0, 2], "seed": [*WHOLE, 2**32], "init_std": [*SCALE, None]}
OPTIONS = {
    "noise": [*SCALE, None],
    "weight_decay": [*SCALE, None],
    "beta": [*REAL, *BAD_FUNCTIONS],
    "replay": [*SHARE, *BAD_FUNCTIONS, ld.Curve([0, 2])],
    "batch_size": [*WHOLE, 0],
    "eta_beta": RATE,
}
WRONG_SHAPE = [*ARRAY, np.ones((5, 7)), np.ones(7)]
LORA = {
    **dict.fromkeys(["K", "M", "rank"], SIZE),
    **dict.fromkeys(["method", "adapter_init", "activation"], (*CHOICE, None)),
    **dict.fromkeys(["source_duration", "target_duration"], (*SCALE, None)),
    **dict.fromkeys(["head_std", "adapter_decay"], SCALE),
    **dict.fromkeys(["v", "D"], (*WRONG_SHAPE, 1.0)),
    "similarity": [*WRONG_SHAPE, None, 1 + 1e-9, -2],
    "frozen_units": [*BOUNDED, 3],
    "consolidation": [*WRONG_SHAPE, -1, [1, -1]],
    **RATES,
    **DRAW,
    **OPTIONS,
}

PARAMS = ld.LoRAParams(**SMALL, source_duration=1, target_duration=1, N=50)
TEACHERS = ld.Teachers.pair(1, 0.5)
DRAWN = ld.Draw(2, TEACHERS, 1)
BLOCKS = {
    "Q": np.eye(2),
    "R": [[0.1], [0]],
    "U": [[0], [0]],
    "V": [[0]],
    "h": np.eye(2),
}
BLOCKS |= {"D": np.ones((2, 1)), "Phi": [[1]]}
STATE = ld.OrderParameters.from_blocks(**BLOCKS)
START = [
    *THING,
    BLOCKS,
    ld.OrderParameters(NAN * STATE.gram, STATE.D, STATE.h, STATE.v, 0.0, STATE.plastic),
    ld.OrderParameters(np.eye(2), STATE.D, STATE.h, STATE.v, 0.0, STATE.plastic),
    ld.OrderParameters(*["a"] * 6),
]
EXAMPLES = np.ones((4, 3)), np.ones(4)
AXES = [
    *THING,
    [("beta", [1])],
    *({name: [1]} for name in ["betta", 1, None, "stages[0].eta_J"]),
]
NAMES = [*LIST, ["betta"], ["rank"], ["seed"], [1], [["beta"]]]
TUNING = {
    "model": [*THING, None],
    "names": [*NAMES, [], None],
    "steps": [*BOUNDED, None],
    "learning_rate": [*SCALE, 0, None],
    "optimizer": [*THING, print],
    "over": [*AXES, {"beta": [1]}],
    "bounds": [*THING, {"eta_J": (0, 1)}, *({"beta": x} for x in [*ARRAY, (3, 2), 1])],
    "times": TIMES,
    **ACCURACY,
}


def fixed(**keywords):
    return lambda c: keywords


def one_stage(**keywords):
    return ld.Experiment(DRAWN, [ld.Stage(**keywords)])


def entering(entry):
    return lambda **keywords: one_stage(duration=1, on_entry=entry(**keywords))


def along(beta, method):
    return ld.sweep(PARAMS, {"beta": beta, "method": method})


# A function, its valid keywords, and the values that each of them must refuse.
CALLS = {
    "LoRAParams": (ld.LoRAParams, partial(lora_keywords, **SMALL), LORA),
    "LoRAParams.replace": (PARAMS.replace, fixed(), LORA),
    "Stage": (
        one_stage,
        lambda c: {"duration": c.duration(), **c.rates(*"JhAD")},
        {
            **dict.fromkeys(["task", "replay_task"], (*BOUNDED, 2, None)),
            **dict.fromkeys(["duration", "decay_A", "decay_D"], SCALE),
            "on_entry": [*THING, None, [ld.Perturb]],
            "consolidation": LORA["consolidation"],
            **RATES,
            **OPTIONS,
        },
    ),
    "Experiment": (
        ld.Experiment,
        fixed(start=DRAWN, stages=[ld.Stage(1)]),
        {"start": START, "stages": [*THING, [], ld.Stage(1)], "activation": CHOICE},
    ),
    "Draw": (
        ld.Draw,
        lambda c: {"K": 2, "teachers": TEACHERS, "rank": 1, **c.draw(5)},
        {"K": SIZE, "teachers": THING, "rank": BOUNDED, "adapter_init": CHOICE}
        | {"head_std": SCALE, "h": WRONG_SHAPE, "D": WRONG_SHAPE, **DRAW},
    ),
    "Teachers": (
        ld.Teachers,
        fixed(gram=np.eye(2), v=np.ones((2, 1))),
        {
            "gram": [
                *WRONG_SHAPE,
                [[1, 2], [2, 1]],
                [[1, 1], [0, 1]],
                np.diag([1e9, -1]),
            ],
            "v": [*ARRAY, np.ones(2)],
        },
    ),
    "Teachers.single": (
        ld.Teachers.single,
        fixed(M=2),
        {"M": SIZE, "graded": CHOICE, "v": WRONG_SHAPE},
    ),
    "Teachers.pair": (
        ld.Teachers.pair,
        lambda c: {"M": 2, "similarity": c.similarity()},
        {"M": SIZE, "similarity": [*WRONG_SHAPE, np.ones((2, 2))], "v": WRONG_SHAPE},
    ),
    "Teachers.many": (
        ld.Teachers.many,
        lambda c: {"M": 2, "similarity": c.correlations(3)},
        {
            "M": [*SIZE, [1, 2], [1, 0, 1], range(10**12)],
            "similarity": [*WRONG_SHAPE, 0.5, np.eye(2) / 2, 2 * np.eye(3) - 1],
            "v": [*WRONG_SHAPE, 1.0, [[1], [1], [1]]],
        },
    ),
    "Curve": (ld.Curve, fixed(), {"values": [*ARRAY, 1.0, np.ones(65)]}),
    "Curve()": (ld.Curve([0, 1]), fixed(), {"fraction": [*JUNK, *NOT_FINITE, None]}),
    "Perturb": (ld.Perturb, fixed(std=1), {"std": SCALE, "renormalise": CHOICE}),
    "NewAdapter": (
        entering(ld.NewAdapter),
        lambda c: {"D": c.matrix(2, 1)},
        {"D": WRONG_SHAPE, "std": SCALE, "overlap": WRONG_SHAPE},
    ),
    **{
        entry.__name__: (
            entering(entry),
            fixed(frozen_units=1),
            {"frozen_units": [*BOUNDED, 3], "task": [*BOUNDED, 2], "inverse": CHOICE},
        )
        for entry in (ld.FreezeUnits, ld.MaskAdapter)
    },
    "committee": (
        ld.committee,
        lambda c: {"K": 2, "M": 2, "duration": c.duration(), "eta_J": c.rate()},
        {"K": SIZE, "M": SIZE, "duration": SCALE, "eta_J": RATE, "h": WRONG_SHAPE}
        | {"graded": CHOICE, "activation": CHOICE, **DRAW},
    ),
    "sequence": (
        ld.sequence,
        fixed(params=PARAMS, teachers=TEACHERS, order=[0, 1, 0]),
        {"params": THING, "teachers": THING, "adapter": CHOICE}
        | {"order": [*LIST, [], [2], [0.0], range(10**12)]},
    ),
    "from_blocks": (
        ld.OrderParameters.from_blocks,
        fixed(**BLOCKS),
        {
            **dict.fromkeys([*"TUSVhv", "Phi", "Xi", "Gamma", "Lambda"], WRONG_SHAPE),
            "Q": [*WRONG_SHAPE, -np.eye(2), [[1, 1], [0, 1]], np.diag([1e9, -1])],
            "R": [*ARRAY, [[2], [0]]],
            "D": ARRAY,
        },
    ),
    "from_weights": (
        ld.OrderParameters.from_weights,
        lambda c: weights(c, 2, 1, 1),
        {
            "J": ARRAY,
            "A": ARRAY,
            **dict.fromkeys(["teachers", "h", "v", "D"], WRONG_SHAPE),
        },
    ),
    "OrderParameters.replace": (
        lambda **changes: PARAMS.experiment(STATE.replace(**changes)),
        fixed(),
        {
            **dict.fromkeys(["D", "h", "v"], ARRAY),
            "gram": [*ARRAY, np.ones((5, 7)), -np.eye(5)],
            "beta": REAL,
            "plastic": [*WRONG_SHAPE, [1, -1]],
        },
    ),
    "solve": (
        ld.solve,
        fixed(experiment=PARAMS),
        {"experiment": [*THING, None], "times": TIMES, "start": START, **ACCURACY},
    ),
    "solve_lora": (ld.solve_lora, fixed(), {"params": [*THING, PARAMS.experiment()]}),
    "simulate": (
        ld.simulate,
        fixed(model=PARAMS),
        {
            **dict.fromkeys(["engine", "independent_starts", "progress"], CHOICE),
            "model": [*THING, None],
            "runs": SIZE,
            "times": TIMES,
            "start": START,
            "N": [*DRAW["N"], 1e300],
            "seed": DRAW["seed"],
            "data": [
                *THING,
                *([2 * EXAMPLES, (*EXAMPLES, x, EXAMPLES[1])] for x in WRONG_SHAPE),
                *([(EXAMPLES[0], x, *EXAMPLES), 2 * EXAMPLES] for x in WRONG_SHAPE),
            ],
        },
    ),
    "simulate: a huge batch": (
        lambda **keywords: ld.simulate(PARAMS.replace(**keywords)),
        fixed(),
        {"batch_size": [1e6, 1e18, 1e300]},
    ),
    "sweep": (
        ld.sweep,
        lambda c: {"model": PARAMS, "axes": {"beta": [c.beta()]}},
        {
            **dict.fromkeys(["runs", "chunk_size"], (*BOUNDED, 0)),
            "engine": CHOICE,
            "model": [*THING, None],
            "axes": [*AXES, None],
            "times": TIMES,
            "keep": [*LIST, None, ["errors"]],
            "gradient": [*NAMES, ["D"]],
            "start": START,
            "out": [3, NAN, ["a"], True, f"{__file__}/below", "a\0"],
            **ACCURACY,
        },
    ),
    "sweep: an axis": (
        along,
        fixed(beta=[1], method=["lora"]),
        {
            "beta": [*LIST, [], [1, NAN], [[1, 2]], range(10**12)],
            "method": [*LIST, [], ["lora", 1], np.eye(2)],
        },
    ),
    "tune": (
        ld.tune,
        fixed(model=PARAMS, names=["beta"], objective=ld.trade_off()),
        TUNING | {"objective": [x for x in THING if not callable(x)]},
    ),
    "front": (
        ld.front,
        fixed(model=PARAMS, names=["beta"], targets=[0.1]),
        TUNING | {"targets": [*LIST[:4], 0, 2.5, 10**9, [], [0], [NAN], [0.1, -1]]},
    ),
    "least_forgetting": (
        ld.least_forgetting,
        fixed(target_error=0.1),
        dict.fromkeys(["target_error", "penalty"], (*SCALE, 0, None)),
    ),
    "trade_off": (ld.trade_off, fixed(), {"weight": [*SHARE, None]}),
}


def refuse(function, keywords, name, value):
    value = value() if isinstance(value, Fresh) else value
    try:
        heard(function, **keywords | {name: value})
    except (ValueError, TypeError) as error:
        require_own(error)
        require_clear(str(error), name)
        return CLEAR
    raise AssertionError(f"a bad {name} was taken")


def call(c, which):
    function, keywords, refused = CALLS[which]
    name = c.pick(refused)
    c.wildness = 0
    return refuse(function, keywords(c), name, c.pick(refused[name]))


def traced(c):
    spoilt = {
        **dict.fromkeys([*RATES, "noise", "weight_decay", "init_std"], -1e-9),
        **dict.fromkeys(["source_duration", "target_duration"], -1.0),
        **{"similarity": 1 + 1e-9, "beta": NAN, "N": 7.0, "seed": 0.5},
    }
    name = c.pick(spoilt)
    c.wildness = 0
    return batch(c, {name: np.float64(c.pick([spoilt[name], NAN, INF, -INF]))})


WORDS = ["many", "", "nan", "1e999", "1j", "[[1],[]]", "{[]}", "1/2", "{'a':1}", "--"]
WORDS += ["9" * 400, "9" * 5000, "[" * 300, "-" * 5000 + "1", "True", "\0"]
RANGES = ["0:1", "0:1:1", "0:1:1e9", "a:b:3", "0:1e999:3", f"0:{'9' * 400}:3", "1,,2"]
SOLVER_FLAGS = {"rtol": ["0", "1"], "atol": ["0"], "max_steps": ["0", "2.5"]}
TIMES_FLAG = {"times": [*RANGES, "2,1", "-1", "1e9"]}
FLAGS = {
    "solve": TIMES_FLAG | SOLVER_FLAGS,
    "simulate": TIMES_FLAG | {"runs": ["0", "1e3"], "engine": ["sparse"]},
    "sweep": {
        "keep": ["errors"],
        "gradient": ["K"],
        "chunk_size": ["0"],
        "runs": ["0"],
    },
    "tune": {"names": ["K"], "steps": ["-1"], "learning_rate": ["0"], "weight": ["2"]},
}
PARAMETER_FLAGS = {name: ["-1e-3", "[1,2,3]"] for name in LORA} | {
    "beta": ["[1,2]"],
    "similarity": ["-1.5e0"],
}
TOML = ["'many'", "nan", "true", "[[1], []]", "{a = 1}", "2020-01-01", "['a']", "-inf"]


def command(c, job):
    flags = c.pick([FLAGS[job], PARAMETER_FLAGS])
    name = c.pick(flags)
    words = [job, *["--axes", "eta_D=1,2"] * (job == "sweep")]
    with tempfile.TemporaryDirectory() as folder:
        if c.rng.random() < 0.3:
            (file := Path(folder, "run.toml")).write_text(f"{name} = {c.pick(TOML)}")
            words += ["--config", str(file)]
        elif job == "sweep" and c.rng.random() < 0.3:
            name = c.pick(["beta", "K", "method"])
            words += [f"{name}={c.pick([*WORDS, *RANGES])}"]
        else:
            words += [f"--{name}", c.pick([*WORDS, *4 * flags[name]])]
        code, out, err = run_command(*words)
    require((code, out, err.count("\n")) == (2, "", 1), f"status {code}: {err[:300]}")
    require_clear(re.sub("expected .*one argument", "needs one, got none", err), name)
    return CLEAR


QUICK = {
    **{
        name: (partial(call, which=name), sum(map(len, refused.values())) / 100 + 1)
        for name, (_, _, refused) in CALLS.items()
    },
    **{f"command: {job}": (partial(command, job=job), 4) for job in FLAGS},
}
TRIALS = QUICK | {"jit and vmap": (traced, 3)}
