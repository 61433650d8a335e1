import ast
import inspect

import pytest

import resilience
from tests.project import ROOT


@pytest.mark.parametrize("name", resilience.__all__)
def test_a_public_name_has_a_docstring_and_is_in_the_docs(name):
    assert inspect.getdoc(getattr(resilience, name))
    assert f"`{name}" in (ROOT / "docs/api.md").read_text()


def test_every_class_has_a_docstring():
    bare = [
        f"{path.name}: {node.name}"
        for path in (ROOT / "resilience").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert bare == []
