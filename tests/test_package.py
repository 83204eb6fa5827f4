"""The package's shape: its layers and its imports."""

import ast

from helpers import TESTS, run_python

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
