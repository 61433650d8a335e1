"""What a name on the command line stands for."""

import sys
import traceback
from contextlib import redirect_stdout
from typing import Any

from resilience.errors import JobNotFound, SettingsError, SetupError
from resilience.jobs.target import Target
from resilience.policy.values import suggest
from resilience.telemetry.redaction import redact
from resilience.worker.discovery import discover


def target_named(name: str) -> Target:
    """With its types, if the code is here. In a folder with no code, any name is taken on trust."""
    if not (known := startable()):
        return Target.of(name)
    if name not in known:
        hint = suggest(name, known)
        raise JobNotFound(f"[worker] modules have no job, unit or workflow named {name}; {hint}")
    try:
        return Target.of(known[name])
    except TypeError as error:
        raise SetupError(str(error)) from None


def startable() -> dict[str, Any]:
    try:
        with redirect_stdout(sys.stderr):  # a module may print as it loads
            return discover().startable
    except SettingsError, SetupError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        places = [f"{f.filename}, line {f.lineno}: " for f in frames[::-1] if f.name == "<module>"]
        place = places[0] if places else ""
        raise SetupError(
            f"[worker] modules can't be loaded: {place}{type(error).__name__}: {redact(str(error))}"
        ) from None
