"""Teacher-student dynamics of fine-tuning and LoRA, solved and differentiated."""

import os
import sys

import lazy_loader

__version__ = "0.1.0"

# Overlaps start near 1e-8 and are compared with terms of order one, so float64 is on
# unless the user has said otherwise.
if "JAX_ENABLE_X64" not in os.environ:
    if "jax" in sys.modules:
        sys.modules["jax"].config.update("jax_enable_x64", True)
    else:
        os.environ["JAX_ENABLE_X64"] = "1"

# The exports are listed in __init__.pyi. Each loads on first use, so that nobody waits
# for a dependency they do not need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
