"""The package's shape: its layers and its imports."""

import ast
import importlib.util
import inspect

import pytest

from helpers import TESTS, run_python
from maxengine import Engine

ROOT = TESTS.parent
LAYERS = [
    "_numerics",
    "_device",
    "_host",
    "_diagnosis",
    "_checkpoint",
    "_loop",
    "callbacks",
    "_engine",
    "__init__",
]


def layers_imported(source, package):
    """Returns the layers that a module imports when it runs. Imports for types do not count."""

    def walk(node):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            for child in ast.iter_child_nodes(node):
                yield from walk(child)

    names = [f"{name}.".split(".") for name in walk(ast.parse(source))]
    inside = {parts[1] for parts in names if parts[0] == "maxengine"}
    return {name if name in [*LAYERS, "post_training"] else "__init__" for name in inside}


@pytest.mark.parametrize(
    "line",
    [
        "import maxengine._host.runner",
        "from maxengine import _host",
        "from .._host import runner",
        "from .. import _host",
        "def late():\n    from maxengine._host.runner import Runner",
    ],
)
def test_every_form_of_import_is_seen(line):
    assert layers_imported(line, "maxengine._device") == {"_host"}


def test_imports_point_down_the_layers_and_recipes_use_the_public_api():
    paths = list((ROOT / "maxengine").rglob("*.py"))
    assert paths
    for path in paths:
        parts = path.relative_to(ROOT).parts
        layer = parts[1].removesuffix(".py")
        allowed = (
            ["__init__", layer] if layer == "post_training" else LAYERS[: LAYERS.index(layer) + 1]
        )
        assert layers_imported(path.read_text(), ".".join(parts[:-1])) <= set(allowed), path


def test_every_method_of_the_engine_documents_its_arguments_and_has_an_example():
    for name, method in vars(Engine).items():
        if inspect.isfunction(method) and not name.startswith("_"):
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
