"""Units: jobs as ordered steps, with their parameters."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from resilience import settings
from resilience.credentials import Secret
from resilience.settings.schedule_tables import StepTable, UnitTable, secret_source
from resilience.settings.sources import dotenv_variable


def steps_of(unit: UnitTable) -> dict[str, StepTable]:
    """In order, by id: the job's name, numbered if it comes again. Receipts are kept by this id."""
    steps, seen = {}, Counter[str]()
    for step in sorted(unit.steps, key=lambda step: step.order):
        seen[step.job] += 1
        steps[step.job if seen[step.job] == 1 else f"{step.job}~{seen[step.job]}"] = step
    return steps


def resolved(parameters: Mapping[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    """With each `{ env = "NAME" }` read from this process's environment, or from `.env`."""

    def resolve(value: Any) -> Any:
        if (variable := secret_source(value)) is not None:
            if (secret := os.environ.get(variable, dotenv_variable(variable))) is None:
                raise settings.current().refuse(
                    path, f"needs the variable {variable}, which is not set"
                )
            return Secret(secret)
        if isinstance(value, dict):
            return {key: resolve(item) for key, item in value.items()}
        return [resolve(item) for item in value] if isinstance(value, list) else value

    return {name: resolve(value) for name, value in parameters.items()}
