"""The same datasets as another person would have written and shipped them."""

import ast
import importlib.util
import py_compile
import sys
from pathlib import Path

_HELPERS = """
def fetch_field(owner, name):
    return getattr(owner, name)
"""


class _Rename(ast.NodeTransformer):
    """Every attribute and method of the datasets' own gets a name that says nothing."""

    def __init__(self, tree):
        nodes = list(ast.walk(tree))
        members = [member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body]
        names = {member.name for member in members if isinstance(member, ast.FunctionDef)}
        names |= {it.id for member in members if isinstance(member, ast.Assign) for it in _stored(member, ast.Name)}
        names |= {node.attr for node in _stored(tree, ast.Attribute)}
        self.new = {name: f"x{number}" for number, name in enumerate(sorted(names)) if not name.startswith("__")}

    def visit_Attribute(self, node):
        node.attr = self.new.get(node.attr, node.attr)
        return self.generic_visit(node)

    def visit_ClassDef(self, node):
        for member in node.body:
            if isinstance(member, ast.FunctionDef):
                member.name = self.new.get(member.name, member.name)
            for part in ast.walk(member) if isinstance(member, ast.Assign) else ():
                if isinstance(part, ast.Name):
                    part.id = self.new.get(part.id, part.id)
                elif isinstance(part, ast.Constant):  # in `__slots__`
                    part.value = self.new.get(part.value, part.value)
        return self.generic_visit(node)


class _Refactor(ast.NodeTransformer):
    """Every attribute is read through a helper, and every condition is moved into a function of its own."""

    def visit_Attribute(self, node):
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) and ast.unparse(node.value) == "self":
            return ast.parse(f"fetch_field(self, {node.attr!r})", mode="eval").body
        return node

    def visit_If(self, node):
        self.generic_visit(node)
        if ":=" not in (test := ast.unparse(node.test)):
            node.test = ast.parse(f"(lambda: {test})()", mode="eval").body
        return node


def _stored(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind) and isinstance(node.ctx, ast.Store)]


def rewritten(module, folder):
    """`module` renamed, refactored, moved into site-packages, and stripped of its source."""
    tree = ast.parse(Path(module.__file__).read_text())
    source = Path(folder, "site-packages", "installed_datasets.py")
    source.parent.mkdir()
    source.write_text(ast.unparse(_Refactor().visit(_Rename(tree).visit(tree))) + _HELPERS)
    compiled = py_compile.compile(source, source.with_suffix(".pyc"), doraise=True)
    source.unlink()
    spec = importlib.util.spec_from_file_location(source.stem, compiled)
    sys.modules[spec.name] = installed = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(installed)
    return installed
