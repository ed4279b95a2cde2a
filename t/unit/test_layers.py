"""The package's shape, as the architecture page states it."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

import celery_batches

ROOT = Path(celery_batches.__file__).parent


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in ROOT.rglob("*.py")}


def imports_of(module):
    """Yield the modules that this one imports, be it in a function or only for its types."""
    path = MODULES[module]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = name_of(path.parent / "__init__.py")
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield name if (name := f"{source}.{alias.name}") in MODULES else source


def test_no_imports_go_in_a_circle():
    order = graphlib.TopologicalSorter({module: set(imports_of(module)) for module in MODULES})
    assert set(order.static_order()) >= set(MODULES)


@pytest.mark.parametrize(
    ("layer", "above"),
    [
        ("worker", {"task", "mixins", "testing", "eager"}),
        ("brokers", {"worker", "trace", "outcomes", "telemetry"}),
    ],
)
def test_a_layer_knows_none_above_it(layer, above):
    members = [module for module in MODULES if module.startswith(f"celery_batches.{layer}")]
    used = {name for module in members for name in imports_of(module) if name in MODULES}
    assert used
    assert not {name.split(".")[1] for name in used} & above


def test_the_core_has_no_io_no_clock_and_no_celery():
    core = {module for module in MODULES if module.startswith("celery_batches.core")}
    outside = {name.split(".")[0] for module in core for name in set(imports_of(module)) - core}
    pure = {"__future__", "collections", "dataclasses", "enum", "heapq", "itertools", "math"}
    assert outside <= {*pure, "typing"}
