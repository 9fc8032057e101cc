"""LoRA against full fine-tuning on the default two-task problem."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt

import lora_dynamics as ld

params = ld.LoRAParams()
figure, ax = plt.subplots(layout="constrained")

print(f"{'method':<8}{'forgetting':>12}{'transfer':>12}")
for method, style in [("lora", "-"), ("full", "--")]:
    solution = ld.solve_lora(params.replace(method=method))
    print(f"{method:<8}{solution.forgetting[-1]:>12.5f}{solution.transfer[-1]:>12.5f}")
    for task, name in enumerate("AB"):
        label = f"task {name}, {method}"
        ax.plot(solution.tau, solution.error[:, task], f"C{task}{style}", label=label)

slope = jax.grad(lambda b: ld.solve_lora(params.replace(beta=b)).forgetting[-1])(1.0)
print(f"LoRA's d(forgetting)/dβ at β = 1: {slope:.5f}")

ax.axvline(float(params.source_duration), color="grey", linewidth=0.8)
ax.set(xlabel=r"$\tau$", ylabel=r"$\epsilon$")
ax.legend()
path = Path("output/errors.png")
path.parent.mkdir(exist_ok=True)
figure.savefig(path, dpi=150)
print(f"Saved {path}")
