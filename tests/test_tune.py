import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lora_dynamics as ld

PARAMS = ld.LoRAParams(
    K=2, M=1, activation="linear", eta_J=0.2, eta_h=0.2, eta_A=0.2, eta_D=0.2,
    source_duration=20, target_duration=10, init_std=0.2, noise=0.3,
    adapter_init="cyclic",
)  # fmt: skip
NAMES = ["eta_A", "similarity", "D"]


def reach(target):
    """Small where the parameter D starts at `target`, whatever the dynamics."""
    return lambda s: jnp.sum((s.D[0] - target) ** 2) + 1e-9 * s.error[-1].sum()


def test_finds_a_known_minimum_in_the_initial_D():
    target = np.array([[0.5], [1.4]])
    best = ld.tune(PARAMS, NAMES, reach(target), steps=60, bounds={"eta_A": (0.1, 0.3)})
    np.testing.assert_allclose(best.params.D, target, atol=5e-3)
    assert best.value == best.history.min()
    assert best.value == pytest.approx(float(reach(target)(ld.solve(best.params))))
    assert np.all((best.path["eta_A"] >= 0.1) & (best.path["eta_A"] <= 0.3))
    assert np.abs(best.path["similarity"]).max() == 1


def test_survives_steps_into_divergence():
    def wants_a_large_adapter(s):
        return -jnp.log(s.Phi[101, 0, 0])

    optimizer = optax.chain(optax.clip(1), optax.sgd(8.0))
    best = ld.tune(
        PARAMS,
        NAMES,
        wants_a_large_adapter,
        steps=8,
        optimizer=optimizer,
    )
    assert np.isnan(best.history[1])
    assert best.value < best.history[0]
    assert ld.solve(best.params).ok


def test_averages_over_axes():
    objective = ld.trade_off(0.25)
    best = ld.tune(PARAMS, NAMES, objective, steps=3, over={"seed": [1, 2]})
    solutions = [ld.solve(best.params.replace(seed=seed)) for seed in (1, 2)]
    expected = np.mean(
        [0.25 * s.forgetting[-1] - 0.75 * s.transfer[-1] for s in solutions]
    )
    assert best.value == pytest.approx(expected)
    assert best.value < best.history[0]


def test_front_meets_its_targets_and_forgets_less_as_they_loosen():
    bounds = {"similarity": (0.5, 0.5)}
    front = ld.front(PARAMS, NAMES, 3, steps=12, bounds=bounds)
    assert front.reached.all()
    assert (front.error[:, 1] <= front.target_error).all()
    assert (np.diff(front.forgetting) < 0).all()
    last = ld.solve(PARAMS.replace(**{name: front[name][-1].values for name in NAMES}))
    assert front.forgetting[-1] == pytest.approx(float(last.forgetting[-1]))
    assert ld.plot.front(front).lines[0].get_ydata()[-1] == front.forgetting[-1]


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ([], {}, "names"),
        (["rank"], {}, "rank"),
        (["beta"], {"steps": -1}, "steps"),
        (["beta"], {"over": {"beta": [1]}}, "over"),
        (["beta"], {"bounds": {"beta": (2, 3)}}, "bounds"),
        (["beta"], {"bounds": {"eta_A": (0, 1)}}, "bounds"),
        (NAMES, {"objective": lambda s: s.error[-1]}, "one number"),
        (NAMES, {"objective": lambda s: jnp.log(-s.error[-1, 1])}, "finite"),
    ],
)
def test_bad_input(names, options, message):
    with pytest.raises(ValueError, match=message):
        ld.tune(PARAMS, names, **{"objective": ld.trade_off()} | options)


def test_an_objective_in_numpy_is_explained():
    with pytest.raises(TypeError, match="objective must be a JAX function"):
        ld.tune(PARAMS, NAMES, lambda s: np.sum(np.asarray(s.error)))
