"""Packages whose names load on first use, which may be in a workflow. `lazy import` won't do there."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any


def lazy_names(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`, given the space-separated names in each of our modules."""
    home_of = {name: home for home, names in homes.items() for name in names.split()}

    def load(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        # Temporal's sandbox would load a second copy of our state, and structlog fails in it.
        # Only `__import__` follows the pass-through; `importlib.import_module` does not.
        workflow = sys.modules.get("temporalio.workflow")
        with workflow.unsafe.imports_passed_through() if workflow else nullcontext():
            return getattr(__import__(f"resilience.{home_of[name]}", fromlist=[name]), name)

    return load
