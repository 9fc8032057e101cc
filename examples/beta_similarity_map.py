"""LoRA's final forgetting over a grid of adapter strengths and task similarities."""

from pathlib import Path

import numpy as np

import lora_dynamics as ld

axes = {"beta": np.linspace(0.2, 2, 10), "similarity": np.linspace(0, 1, 11)}
grid = ld.sweep(ld.LoRAParams(), axes)
print(grid.forgetting.isel(tau=-1).to_pandas().round(2))

path = Path("output/beta_similarity_map.png")
path.parent.mkdir(exist_ok=True)
ld.plot.heat_map(grid).figure.savefig(path, dpi=150)
print(f"Saved {path}")
