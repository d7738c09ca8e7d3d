import os

import pytest
from tpu.rig import OFFLINE

os.environ.update(OFFLINE)  # before any test imports JAX


@pytest.fixture(autouse=True, scope="session")
def _own_compilation_cache(tmp_path_factory):
    import jax

    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("xla")))
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_disable_most_optimizations", True)  # compiling outlasts running
