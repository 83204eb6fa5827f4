import gc
import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("MPLBACKEND", "agg")

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_disable_most_optimizations", True)  # The tests mostly wait on compiling.

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def warnings_of(caplog):
    """Returns a function that lists what has been logged on the maxengine logger."""
    gc.collect()  # Engines of earlier tests deliver their last warnings when they are collected.
    caplog.clear()
    return lambda: [r.getMessage() for r in caplog.records if r.name == "maxengine"]
