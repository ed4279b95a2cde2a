"""The package's shape, as the architecture page states it."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

import celery_batches
from celery_batches.compat import hooks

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
        ("worker", {"task", "mixins", "testing"}),
        ("brokers", {"task", "worker", "run", "telemetry"}),
        ("run", {"task", "worker", "brokers"}),
        ("compat", {"task", "worker", "run", "brokers"}),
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
    pure = {
        "__future__",
        "collections",
        "dataclasses",
        "enum",
        "functools",
        "hashlib",
        "heapq",
        "itertools",
        "operator",
        "math",
    }
    assert outside <= {*pure, "operator", "typing"}


def nodes_of(module):
    return list(ast.walk(ast.parse(MODULES[module].read_text())))


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def test_private_names_of_other_packages_stand_only_in_compat_and_brokers():
    own = {"_make", "_replace", "_asdict"}  # a named tuple's
    own |= {
        "_outcome",
        "_replaced",
        "_invalid",
        "_decide",
        "_submit",
    }  # ours, and hidden from users
    found = set()
    for module in MODULES:
        if module.startswith(("celery_batches.compat", "celery_batches.brokers")):
            continue
        for node in nodes_of(module):
            if isinstance(node, ast.Attribute) and not is_self(node.value):
                names = [node.attr]
            elif isinstance(node, ast.ImportFrom):
                names = [*(node.module or "").split("."), *(alias.name for alias in node.names)]
            else:
                continue
            found |= {(module, name) for name in names if is_private(name) and name not in own}
    assert not found


def test_every_patch_is_made_through_the_table_of_hooks():
    names = {hook.name for hook in hooks.ALL}
    nodes = [node for module in MODULES for node in nodes_of(module)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    stored = [a for a in attributes if isinstance(a.ctx, ast.Store) and not is_self(a.value)]
    namesakes = "run.flush", "properties[name].lock"  # not the pool's, nor a log handler's
    assigned = {a.attr for a in stored if ast.unparse(a) not in namesakes}
    assert not assigned & names
    used = {a.attr for a in attributes if getattr(a.value, "id", None) == "hooks"}
    assert used == {name for name, value in vars(hooks).items() if isinstance(value, hooks.Hook)}
