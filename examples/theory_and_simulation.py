"""SGD against the ODEs: the gap between them falls as 1/√N."""

from pathlib import Path

import lora_dynamics as ld

params = ld.LoRAParams(init_std=0.3, source_duration=10, target_duration=10)
theory = ld.solve_lora(params)

for N in [100, 400, 1600]:
    runs = ld.simulate(params, runs=8, N=N)
    print(f"N = {N:>4}: R strays by {runs.distance(theory, 'R').mean():.4f}")

path = Path("output/theory_and_simulation.png")
path.parent.mkdir(exist_ok=True)
ld.plot.errors(theory, runs).figure.savefig(path, dpi=150)
print(f"Saved {path}")
