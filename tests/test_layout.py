"""Imports point only down the table in docs/architecture.md, and no modules import each other in a circle."""

import ast
import graphlib

from tests.support.faults import CHECKOUT

LAYERS = [
    ("", "__main__", "legacy", "loader", "stateful", "diagnostics"),
    ("integrations", "resumable"),
    ("checkpoint",),
    ("iterators",),
    ("supervision",),
    ("worker",),
    ("fetch",),
    ("diagnostics.timing",),
    ("recovery",),
    ("downloads",),
    ("resources",),
    ("retry",),
    ("transport",),
]
PATHS = {
    ".".join(part for part in path.relative_to(CHECKOUT).with_suffix("").parts[1:] if part != "__init__"): path
    for path in (CHECKOUT / "resilient_loader").rglob("*.py")
}


def imports_of(module):
    for node in ast.walk(ast.parse(PATHS[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "resilient_loader":
            source = node.module.partition(".")[2]
            yield from (name if (name := f"{source}.{it.name}".strip(".")) in PATHS else source for it in node.names)


def layer_of(module):
    found = {name: at for at, names in enumerate(LAYERS) for name in names if f"{module}.".startswith(f"{name}.")}
    return found[max(found, key=len)] if found else len(LAYERS)


def test_imports_point_down_and_form_no_circle():
    graph = {module: set(imports_of(module)) for module in PATHS}
    graphlib.TopologicalSorter(graph).prepare()
    assert [(one, other) for one in graph for other in graph[one] if layer_of(other) < layer_of(one)] == []
