"""The direction of imports in both packages, also of those for typing or inside functions."""

import ast
import graphlib
import pathlib

import pytest

ROOT = pathlib.Path(__file__).parents[2]
FILES = {
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
    for root in (ROOT / "python", ROOT / "deep_ep/src")
    for path in root.rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {module: FILES.keys() & imports_of(path) for module, path in FILES.items()}


@pytest.mark.parametrize("depth", [None, 2], ids=["files", "folders"])
def test_nothing_imports_in_a_circle(depth):
    def unit(module):
        return ".".join(module.split(".")[:depth])

    graph = graphlib.TopologicalSorter()
    for module, imported in IMPORTS.items():
        graph.add(unit(module), *({unit(other) for other in imported} - {unit(module)}))
    assert len(list(graph.static_order())) > 10


def test_the_drop_in_uses_one_private_module_and_nothing_else_uses_that():
    for module, imported in IMPORTS.items():
        private = {other for other in imported if other.startswith("tokenyard._")}
        if module.startswith("deep_ep"):
            assert private <= {"tokenyard._drop_in"}, module
        else:
            assert "tokenyard._drop_in" not in private, module
