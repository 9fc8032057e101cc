"""LoRA against full fine-tuning on the default two-task problem."""

from pathlib import Path

import jax

import lora_dynamics as ld

params = ld.LoRAParams()
ax = None

print(f"{'method':<8}{'forgetting':>12}{'transfer':>12}")
for method in ["lora", "full"]:
    solution = ld.solve_lora(params.replace(method=method))
    print(f"{method:<8}{solution.forgetting[-1]:>12.5f}{solution.transfer[-1]:>12.5f}")
    ax = ld.plot.errors(solution, ax=ax, label=method)

slope = jax.grad(lambda b: ld.solve_lora(params.replace(beta=b)).forgetting[-1])(1.0)
print(f"LoRA's d(forgetting)/dβ at β = 1: {slope:.5f}")

path = Path("output/errors.png")
path.parent.mkdir(exist_ok=True)
ax.figure.savefig(path, dpi=150)
print(f"Saved {path}")
