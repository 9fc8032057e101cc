"""Functions of time: what identifies them, and their jumps."""

import gc
import pickle
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad

import lora_dynamics as ld

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

START = ld.OrderParameters.from_blocks(Q=[[0]], R=[[0]], h=[[1]])


def unit(rate, duration=200.0):
    """A linear unit, for which 1 − R = exp(−∫η dτ)."""
    return ld.Experiment(START, [ld.Stage(duration, eta_J=rate)], "linear")


def integral(rate, duration=200.0, **options):
    return -jnp.log1p(-ld.solve(unit(rate, duration), **options).R[-1, 0, 0])


def burst(height, first, last):
    return lambda tau: jnp.where((tau >= first) & (tau < last), height, 0.0)


RATE = 0.002


def reads_a_global(tau):
    return RATE + 0 * tau


@pytest.mark.slow
def test_a_function_is_what_it_computed_when_it_was_given(monkeypatch):
    def through_each_engine(model):
        options = {"times": [200], "progress": False}
        grid = ld.sweep(model, {"stages[0].noise": [0]}, keep=["R"], **options)
        runs = ld.simulate(model, N=50, **options)
        return [ld.solve(model).R[-1].item(), grid.R.item(), runs.R.item()]

    old = unit(reads_a_global)
    before = through_each_engine(old)
    monkeypatch.setitem(globals(), "RATE", 0.005)
    after = through_each_engine(unit(reads_a_global))
    np.testing.assert_allclose(before[:2], 1 - np.exp(-0.4), 1e-6)
    np.testing.assert_allclose(after[:2], 1 - np.exp(-1), 1e-6)
    assert after[2] == pytest.approx(1 - np.exp(-1), abs=0.03)
    assert through_each_engine(old) == before


@pytest.mark.slow
def test_a_changed_array_or_formula_is_seen_too():
    table, shape = np.array([0.001, 0.002]), [jnp.add]

    def rate(tau):
        return shape[0](table[0], jnp.asarray(table)[1] + 0 * tau)

    assert integral(rate) == pytest.approx(0.6, 1e-6)
    table[1] = 0.004
    assert integral(rate) == pytest.approx(1.0, 1e-6)
    shape[0] = jnp.maximum
    assert integral(rate) == pytest.approx(0.8, 1e-6)


@pytest.mark.slow
def test_new_functions_of_one_form_neither_compile_nor_stay(caplog):
    functions = [burst(0.1 * i, 10.0 + i, 12.5 + i) for i in range(1, 4)]
    integral(burst(0.5, 1.0, 2.0))
    with jax.log_compiles():
        found = list(map(integral, functions))
    np.testing.assert_allclose(found, [0.25, 0.5, 0.75], 1e-5)
    assert "Compiling" not in caplog.text
    references = list(map(weakref.ref, functions))
    del functions
    gc.collect()
    assert [each() for each in references] == [None] * 3


@given(st.floats(0, 199), st.floats(1e-6, 1))
def test_no_burst_is_stepped_over(first, length):
    found = integral(burst(0.9, first, first + length))
    assert found == pytest.approx(0.9 * length, rel=1e-5)


@pytest.mark.slow
def test_a_burst_of_both_layers():
    rate = burst(0.9, 41, 42)
    draw = ld.Draw(K=2, teachers=ld.Teachers.single(M=1), init_std=0.3)
    solution = ld.solve(ld.Experiment(draw, [ld.Stage(200, eta_J=rate, eta_h=rate)]))
    assert solution.error[-1, 0] == pytest.approx(0.157772, abs=1e-6)


def by_cond(tau):
    inner = burst(0.5, 0, 77.1)
    return jax.lax.cond(tau > 77, inner, jnp.zeros_like, tau)


def by_index(tau):
    return jnp.zeros(400).at[123].set(0.4)[(2 * tau).astype(int)]


def by_search(tau):
    return jnp.array([0, 0.5, 0])[jnp.searchsorted(jnp.array([60.2, 60.3]), tau)]


def by_joining(tau):
    parts = list(map(optax.constant_schedule, [0.0, 0.7, 0.0]))
    return optax.join_schedules(parts, [90, 90.5])(tau)


FORMS = {
    "product": (lambda t: 0.9 * (t > 41) * (t < 41.01), 0.009),
    "distance": (lambda t: 0.9 * (abs(t - 41.3) < 0.005), 0.009),
    "square": (lambda t: 0.9 * ((t - 41.3) ** 2 < 1e-4), 0.018),
    "period": (lambda t: jnp.where((t + 5) % 20 < 0.1, 0.5, 0), 0.5),
    "floor": (lambda t: jnp.where(jnp.floor(10 * t) == 1234, 0.5, 0), 0.05),
    "tent": (lambda t: jnp.maximum(0, 1 - 10 * abs(t - 150.1)), 0.1),
    "bell": (lambda t: jnp.exp(-(((t - 88.3) / 0.05) ** 2)), 0.05 * np.pi**0.5),
    "sigmoids": (
        lambda t: (jnp.tanh(50 * (t - 70)) - jnp.tanh(50 * (t - 70.3))) / 2,
        0.3,
    ),
    "wave": (lambda t: 0.5 * (jnp.sin(t / 10) > np.cos(0.002)), 0.06),
    "interp": (lambda t: jnp.interp(t, np.array([9, 9.1, 9.2]), np.eye(3)[1]), 0.1),
    "cond": (by_cond, 0.05),
    "index": (by_index, 0.2),
    "search": (by_search, 0.05),
    "join": (by_joining, 0.35),
    "staircase": (optax.exponential_decay(0.01, 50, 0.5, staircase=True), 0.9375),
    "warm-up": (optax.warmup_cosine_decay_schedule(0, 1, 0.2, 0.6), 0.3),
}


@pytest.mark.parametrize(
    "group", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2, 3))]
)
def test_each_way_to_write_a_burst(group):
    """Four stages, each with a form of its own, compile sooner than four experiments."""
    rates, areas = zip(*list(FORMS.values())[group::4], strict=True)
    stages = [ld.Stage(200, eta_J=rate) for rate in rates]
    ends = ld.solve(ld.Experiment(START, stages, "linear")).R[::100, 0, 0]
    np.testing.assert_allclose(np.diff(-np.log1p(-ends)), areas, rtol=2e-5)


def _moving(x):
    height, first, last, duration = x
    rate = burst(height, first, last)
    return integral(lambda t: rate(t) * t / 50 + 0.001 * (t > 150), duration, rtol=1e-9)


def _moving_exactly(x):
    height, first, last, duration = x
    return height * (last**2 - first**2) / 100 + 0.001 * (duration - 150)


@pytest.mark.parametrize(
    "derivative",
    [
        jax.jacrev,
        pytest.param(jax.jacfwd, marks=pytest.mark.slow),
        pytest.param(jax.hessian, marks=pytest.mark.slow),
    ],
)
def test_derivatives_see_jumps_move(derivative):
    x = jnp.array([[0.5, 41, 42, 200], [0.1, 100, 103, 170]])
    found = jax.jit(jax.vmap(derivative(_moving)))(x)
    wanted = jax.vmap(derivative(_moving_exactly))(x)
    np.testing.assert_allclose(found, wanted, 1e-6, 1e-8)


@pytest.mark.slow
def test_the_slope_in_a_duration_past_a_jump():
    rate = optax.piecewise_constant_schedule(0.9, {100: 0.1})
    params = ld.LoRAParams(K=3, eta_A=rate, eta_D=rate)

    def forgetting(duration):
        return ld.solve(params.replace(target_duration=duration)).forgetting[-1]

    assert jax.grad(forgetting)(200.0) == pytest.approx(-1.20e-4, abs=1e-6)


@pytest.mark.slow
def test_the_slope_in_a_burst_of_no_height():
    def forgetting(share):
        params = ld.LoRAParams(K=3, replay=burst(share, 180, 190))
        return ld.solve(params).forgetting[-1]

    assert jax.grad(forgetting)(0.0) == pytest.approx(-1.764, abs=1e-3)


@pytest.mark.slow
def test_scheduled_jumps_give_what_stages_give():
    draw = ld.Draw(2, ld.Teachers.pair(1, 0.5), 1, "cyclic", init_std=0.3)
    common = {"task": 1, "eta_h": 0.5, "eta_D": 0.5}
    rate = optax.piecewise_constant_schedule(0.9, {4: 0.1})
    whole = ld.Stage(10, eta_A=rate, beta=lambda t: 1.0 + (t > 4) + (t > 7), **common)
    parts = [
        ld.Stage(duration, eta_A=rate, beta=beta, **common)
        for duration, rate, beta in [(4, 0.9, 1), (3, 0.09, 2), (3, 0.09, 3)]
    ]
    found, wanted = (
        ld.solve(ld.Experiment(draw, stages), times=[2, 4, 5, 7, 10], rtol=1e-10)
        for stages in ([whole], parts)
    )
    np.testing.assert_array_equal(found.beta, [1, 1, 2, 2, 3])
    np.testing.assert_allclose(found.error, wanted.error, 1e-8)


def hidden_burst(tau):
    moved = jax.lax.while_loop(lambda x: (x > 41) & (x < 41.25), lambda x: x + 1, tau)
    return moved - tau


@pytest.mark.slow
def test_a_function_that_cannot_be_read_warns_unless_its_jumps_are_declared():
    with pytest.warns(UserWarning, match="while.*eta_J.*with_breakpoints"):
        unit(hidden_burst)
    declared = ld.with_breakpoints(hidden_burst, [41, 41.25])
    assert integral(declared) == pytest.approx(0.25, rel=1e-5)


@pytest.mark.optimised
@pytest.mark.slow
def test_too_many_jumps_keep_their_numbers_and_warn():
    def comb(period):
        return unit(lambda tau: 0.002 + 0.002 * (tau % period < period / 2))

    assert ld.solve(comb(0.25)).R[-1].item() == pytest.approx(1 - np.exp(-0.6), 1e-6)
    with pytest.warns(UserWarning, match="more often"):
        solution = ld.solve(comb(0.125))
    assert solution.ok
    assert "more often" in solution.message
    assert solution.R[-1].item() == pytest.approx(1 - np.exp(-0.6), 0.05)


@pytest.mark.slow
def test_a_batch_under_jit_warns_once():
    def one(period):
        return integral(lambda tau: 0.002 * (tau % period < period / 2))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.jit(jax.vmap(one))(jnp.array([10, 0.125, 0.1])).block_until_ready()
        jax.effects_barrier()
    assert ["more often" in str(each.message) for each in caught] == [True]


@pytest.mark.slow
def test_jumps_that_part_under_a_derivative_warn():
    def area(end):
        return integral(lambda tau: 0.002 * (tau < end) + 0.001 * (tau < 50.0))

    with pytest.warns(UserWarning, match="same time"):
        jax.block_until_ready((jax.grad(area)(50.0), jax.effects_barrier()))


def fading(tau):
    return 0.01 * jnp.exp(-tau / 50) * (tau < 120)


def test_a_function_survives_pickling():
    again = pickle.loads(pickle.dumps(unit(fading)))
    area = quad(fading, 0, 120)[0]
    assert ld.solve(again).R[-1].item() == pytest.approx(1 - np.exp(-area), 1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0.5, [1]), "function must be"),
        ((ld.Curve([1, 2]), [1]), "function must be"),
        ((fading, [-1]), "breakpoints must be.*-1"),
        ((fading, [[1, 2]]), "breakpoints must be a list"),
    ],
)
def test_bad_breakpoints(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ld.with_breakpoints(*arguments)
