"""Learn task A, adapt to task B by LoRA, merge the adapter, and go back to task A."""

from pathlib import Path

import lora_dynamics as ld

teachers = ld.Teachers.pair(M=1, similarity=0.5)
experiment = ld.Experiment(
    ld.Draw(K=3, teachers=teachers, rank=1, init_std=0.1),
    [
        ld.Stage(40, task=0, eta_J=0.9, eta_h=0.9),
        ld.Stage(60, task=1, eta_A=0.9, eta_D=0.9, eta_h=0.9, beta=1.0),
        ld.Stage(40, task=0, eta_J=0.9, eta_h=0.9, on_entry=ld.MergeAdapter()),
    ],
)
solution = ld.solve(experiment)
print(solution)

path = Path("output/own_experiment.png")
path.parent.mkdir(exist_ok=True)
ld.plot.errors(solution).figure.savefig(path, dpi=150)
print(f"Saved {path}")
