"""The package's shape: its layers, its imports and its reference page."""

import ast
import inspect

import maxengine
from helpers import TESTS, run_python
from maxengine import callbacks, post_training

ROOT = TESTS.parent
LAYERS = [
    "_numerics",
    "_device",
    "_host",
    "_checkpoint",
    "_loop",
    "callbacks",
    "_engine",
    "__init__",
]


def imports_of(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    modules = (node.module for node in nodes if isinstance(node, ast.ImportFrom))
    return {f"{m}.__init__".split(".")[1] for m in modules if m.split(".")[0] == "maxengine"}


def test_imports_point_down_the_layers_and_recipes_use_the_public_api():
    paths = list((ROOT / "maxengine").rglob("*.py"))
    assert paths
    for path in paths:
        layer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        allowed = (
            ["__init__", layer] if layer == "post_training" else LAYERS[: LAYERS.index(layer) + 1]
        )
        assert imports_of(path) <= set(allowed), path


def test_importing_loads_no_optional_library_and_starts_no_backend():
    script = """
import sys, jax, maxengine, maxengine.callbacks, maxengine.post_training
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
print(sorted({"orbax.checkpoint", "matplotlib", "tensorboardX", "tqdm"} & set(sys.modules)))
"""
    assert run_python("-c", script) == "[]\n"


def test_the_reference_covers_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    names = [*maxengine.__all__, *callbacks.__all__, *post_training.__all__]
    names += [name for name in vars(maxengine.Engine) if not name.startswith("_")]
    names += inspect.signature(maxengine.Engine.__init__).parameters.keys() - {"self"}
    assert [name for name in names if f"`{name}" not in page] == []
