"""Sets Django up for our commands, before they import any of the application's code."""

import os
import sys
from contextlib import redirect_stdout
from functools import cache

from resilience.settings.sources import dotenv_variable

VARIABLE = "DJANGO_SETTINGS_MODULE"


@cache
def set_up_django() -> Exception | None:
    """Returns what went wrong, which only a command that needs the application's code reports."""
    try:
        if module := os.environ.get(VARIABLE) or dotenv_variable(VARIABLE):
            os.environ[VARIABLE] = module
            import django

            with redirect_stdout(sys.stderr):
                django.setup()
            import django.db  # by which a worker knows to look after its connections
    except UnicodeDecodeError:  # of `.env`, which the settings will report
        return None
    except Exception as error:
        return error
    return None
