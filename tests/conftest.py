import jax
import matplotlib
from hypothesis import settings

import lora_dynamics  # noqa: F401  (switches float64 on)

jax.config.update("jax_numpy_rank_promotion", "raise")
matplotlib.use("Agg")
settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True)
settings.load_profile("quick")
