"""What many stages, many functions of time and users' components cost."""

import resource
from functools import partial

import jax.numpy as jnp
from measure import in_fresh_process, in_rounds, machine, report, seconds

import lora_dynamics as ld


def stages() -> None:
    params = ld.LoRAParams(K=2, M=1, source_duration=5, target_duration=5, init_std=0.3)
    teachers = ld.Teachers.pair(1, 0.5)
    few, many = (
        partial(ld.solve, ld.sequence(params, teachers, [0, 1] * (count // 2)))
        for count in (40, 400)
    )
    few(), many()
    short, long = in_rounds(partial(seconds, few, 3), partial(seconds, many, 3))
    report("400 stages / 40 stages", long / short, high=15)


def growth_for_each_function() -> float:
    """In MiB."""

    def peak_after(rates: range) -> float:
        for rate in rates:
            params = ld.LoRAParams(K=2, M=1, eta_A=lambda tau, x=rate: 1 / (x + tau))
            ld.solve_lora(params)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    before = peak_after(range(2, 12))
    return (peak_after(range(12, 112)) - before) / 100


class Small(ld.Penalty):
    strength: float

    def __call__(self, state: ld.OrderParameters) -> jnp.ndarray:
        return self.strength * (jnp.trace(state.Phi) + jnp.sum(state.D**2)) / 2


def components() -> None:
    own = partial(ld.solve_lora, ld.LoRAParams(penalties=Small(0.01)))
    built_in = partial(ld.solve_lora, ld.LoRAParams(adapter_decay=0.009))
    own(), built_in()
    slow, fast = in_rounds(partial(seconds, own, 9), partial(seconds, built_in, 9))
    report("weight decay as a user's penalty / as a keyword", slow / fast)


if __name__ == "__main__":
    print(machine())
    # A child starts with its parent's peak memory, so this goes before any compiling.
    growth, _ = in_fresh_process(growth_for_each_function)
    report("MiB of peak memory for each new lambda", growth, high=1)
    stages()
    components()
