import ast
import re

import pytest

import resilience.api
import resilience.testing
from resilience.settings.tables import TABLES, ResourceTable
from tests.project import ROOT
from tools import reference


@pytest.mark.parametrize("module", [resilience, resilience.api, resilience.testing])
def test_each_public_name_has_a_docstring_and_is_in_the_reference(module):
    prefix = "" if module is resilience else f"{module.__name__}."
    listed = re.findall(r"(?m)^(?:###|\|) `([\w.]+)`", (ROOT / "docs/api.md").read_text())
    assert [name for name in module.__all__ if prefix + name not in listed] == []
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


def test_each_setting_is_in_the_reference():
    text = (ROOT / "docs/settings.md").read_text()
    keys = {key for table in [*TABLES.values(), ResourceTable] for key in table.model_fields}
    assert {key for key in keys - {"jobs"} if f"| `{key}` |" not in text} == set()


def test_the_reference_is_what_the_docstrings_say():
    stale = [page.name for page, text in reference.pages().items() if page.read_text() != text]
    assert not stale, "run `make reference`"


def test_every_class_has_a_docstring():
    bare = [
        f"{path.name}: {node.name}"
        for path in (ROOT / "resilience").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert bare == []
