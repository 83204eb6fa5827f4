"""The package's shape: its layers and its imports."""

import ast
import graphlib
import importlib.util
import inspect
import re

import optax
import pytest
from flax import nnx

from helpers import TESTS, run_python
from maxengine import Engine, post_training
from maxengine._host.interface import EngineBase

ROOT = TESTS.parent
LAYERS = [
    "_forest",
    "_numerics",
    "_state",
    "_sharding",
    "_step",
    "_host",
    "_diagnosis",
    "_checkpoint",
    "_history",
    "_fit",
    "_engine",
]
# The helpers that the upper packages share with the engine, so that each exists once.
SHARED = [
    "maxengine._checkpoint.arrays",
    "maxengine._checkpoint.encoding",
    "maxengine._checkpoint.errors",
    "maxengine._host.interface",
    "maxengine._host.out_of_memory",
    "maxengine._state.batch",
    "maxengine._step.microbatches",
    "maxengine._sharding.placing",
    "maxengine._sharding.processes",
    "maxengine._numerics.checks",
    "maxengine._numerics.metrics",
    "maxengine._numerics.rounding",
    "maxengine._numerics.sizes",
    "maxengine._sharding.axes",
    "maxengine._sharding.mesh",
    "maxengine._state.graph",
    "maxengine._state.parts",
    "maxengine._state.sampled",
    "maxengine._step.jaxprs",
    "maxengine._step.optimizer",
    "maxengine._forest",
    "maxengine.post_training._batching",
]
BUILT_ON_THE_PUBLIC_API = {"post_training": [], "pretrained": ["post_training"]}
ON_TOP = "tune", "__main__"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "maxengine").rglob("*.py")
}


def imported(source, package):
    """Returns the package's modules that a source imports anywhere, even for types alone."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            parts = [f"{module}.{alias.name}" for alias in node.names]
            names += [name if name in MODULES else module for name in parts]
    return set(names) & MODULES.keys()


IMPORTS = {
    name: imported(path.read_text(), ".".join(path.relative_to(ROOT).parts[:-1]))
    for name, path in MODULES.items()
}


@pytest.mark.parametrize(
    "line",
    [
        "import maxengine._host.runner",
        "from maxengine._host import runner",
        "from .._host.runner import Runner",
        "def late():\n    from maxengine._host.runner import Runner",
        "if TYPE_CHECKING:\n    from maxengine._host.runner import Runner",
    ],
)
def test_every_form_of_import_is_seen(line):
    assert imported(line, "maxengine._step") == {"maxengine._host.runner"}


def layer_of(module):
    return f"{module}.".split(".")[1]


def test_imports_point_down_the_layers_and_the_upper_ones_use_the_public_api():
    for module, others in IMPORTS.items():
        layer = layer_of(module)
        for other in (other for other in others if layer_of(other) != layer):
            if layer in ON_TOP:
                assert layer_of(other) != "__main__", module
            elif layer in BUILT_ON_THE_PUBLIC_API:
                public = ["maxengine", *(f"maxengine.{x}" for x in BUILT_ON_THE_PUBLIC_API[layer])]
                assert other in [*public, *SHARED], module
            else:
                below = LAYERS if layer in ("", "callbacks") else LAYERS[: LAYERS.index(layer)]
                assert layer_of(other) in below, module


def test_no_modules_import_each_other_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(MODULES)


def test_every_method_of_the_engine_documents_its_arguments_and_has_an_example():
    for name, method in inspect.getmembers(Engine, inspect.isfunction):
        if not name.startswith("_"):
            signature = inspect.signature(method)
            needed = [">>> ", *(f"  {argument}: " for argument in list(signature.parameters)[1:])]
            needed += ["Returns:"] * (signature.return_annotation is not None)
            assert [part for part in needed if part not in method.__doc__] == [], name


def test_importing_loads_no_optional_library_and_starts_no_backend():
    script = """
import sys, jax, maxengine, maxengine.callbacks, maxengine.post_training
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
print(sorted({"orbax.checkpoint", "matplotlib", "tensorboardX", "tqdm"} & set(sys.modules)))
"""
    assert run_python("-c", script) == "[]\n"


def test_only_the_interface_reads_an_engines_private_attributes():
    engine = Engine(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optax.sgd(0.1), lambda model, x: 0)
    names = [*vars(engine), *vars(Engine), *EngineBase.__slots__]
    private = {name for name in names if re.match("_(?!_|pytree_|repr_|abc_)", name)}
    assert {"_host", "_options", "_placement", "_prepare"} <= private
    for module in MODULES.keys() - {"maxengine._engine", "maxengine._host.interface"}:
        reads = (
            x
            for x in ast.walk(ast.parse(MODULES[module].read_text()))
            if isinstance(x, ast.Attribute)
        )
        is_an_engine = layer_of(module) == "post_training"
        found = {x.attr for x in reads if is_an_engine or ast.unparse(x.value) != "self"}
        assert not found & private, module
    for subclass in (x for x in vars(post_training).values() if isinstance(x, type)):
        assert not private & vars(subclass).keys(), subclass


@pytest.mark.parametrize("name", ["idle_groups", "token_rows", "hidden_states", "parents"])
def test_the_engine_knows_no_name_of_a_layer_above(name):
    lower = (path for module, path in MODULES.items() if layer_of(module) in LAYERS[1:])
    assert not [path.name for path in lower if re.search(f'[".]{name}[".]', path.read_text())]
