import gc
import logging
import os
import shutil

import jax
import pytest

pytest_plugins = ["support.time_limit"]

# The heap grows large, and at the usual rate the collector takes a tenth of the run.
gc.set_threshold(100_000)

# Several workers and their subprocesses share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# With no driver, the CUDA plugin serves only as a compiler, and its complaint about cuDNN is noise.
if not shutil.which("nvidia-smi"):
    logging.getLogger("jax._src.xla_bridge").addFilter(
        lambda record: "jax_plugins.xla_cuda" not in record.getMessage()
    )

from support import backends  # noqa: E402 (it starts JAX's back ends)


@pytest.fixture(params=backends.NAMES)
def backend(request):
    """Runs the test once on each back end."""
    with backends.use(request.param):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
