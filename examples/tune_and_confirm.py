"""Tune LoRA on the ODE, then check the gain by SGD on seeds that tuning never saw."""

import numpy as np

import lora_dynamics as ld

params = ld.LoRAParams(
    K=4, rank=2, adapter_init="cyclic", source_duration=50, target_duration=50,
    init_std=0.1, N=4000,
)  # fmt: skip
seen, unseen = range(4), range(100, 108)

target = 1.2 * ld.sweep(params, {"seed": seen}).error.isel(tau=-1, task=1).max().item()
objective = ld.least_forgetting(target)
best = ld.tune(
    params, ["beta", "eta_A", "eta_D"], objective, steps=30, over={"seed": seen}
)
print(best)

print(f"\nSGD on {len(unseen)} new seeds; the target for error B was {target:.4f}")
for name, model in [("before", params), ("after", best.params)]:
    runs = ld.sweep(model, {"seed": unseen}, runs=1, times=[100]).squeeze()
    forgetting, error = runs.forgetting.values, runs.error.sel(task=1).values
    uncertainty = forgetting.std(ddof=1) / np.sqrt(len(unseen))
    print(
        f"{name:<7} forgetting {forgetting.mean():.4f} ± {uncertainty:.4f}, "
        f"error B {error.mean():.4f}"
    )
