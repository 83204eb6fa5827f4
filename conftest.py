"""Set-up for all tests, and for the examples in docstrings."""

import gc
import importlib.metadata
import os
import signal

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("MPLBACKEND", "agg")
# Most of the tests' time goes to compiling tiny programs, and pytest already uses every core.
FLAGS = [
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_multi_thread_eigen=false",
]
if importlib.metadata.version("jaxlib").startswith("0.10."):  # It compiles several times faster so.
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))

import hypothesis
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from helpers import configure_jax
from maxengine import Engine

configure_jax(devices=int(os.environ.get("CPU_DEVICES", 8)))
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.


# Every case of these is kept: the manual's pages, and what earlier releases wrote.
IN_FULL = "test_docs.py", "test_released.py", "test_formats.py"


def pytest_addoption(parser):
    parser.addoption("--last-cases", action="store_true", help="run each test's last case only")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("last_cases"):
        last = {item.nodeid.partition("[")[0]: item for item in items}.values()
        left_out = [x for x in items if x not in last and x.path.name not in IN_FULL]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


def pytest_configure(config):
    # Most tests compile a step that another has compiled before.
    jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    gc.collect()  # Engines of earlier tests deliver their last warnings when they are collected.
    gc.freeze()  # Or each collection would walk through the libraries, and all that JAX has cached.


hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def warnings_of(caplog):
    """Returns a function that lists what has been logged on the maxengine logger."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "maxengine"]


@pytest.fixture(autouse=True)
def names_from_the_engines_docstring(request, doctest_namespace, monkeypatch):
    if isinstance(request.node, pytest.DoctestItem):
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))
        model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        engine = Engine(model, optax.adam(0.1), lambda model, x: jnp.mean(model(x) ** 2))
        doctest_namespace.update(jax=jax, jnp=jnp, nnx=nnx, optax=optax)
        doctest_namespace.update(Engine=Engine, model=model, engine=engine, batch=jnp.ones((4, 2)))
