"""Logging for our commands. The library itself never configures it."""

import logging
import sys
from typing import Any

import structlog
from structlog.typing import EventDict

from resilience._internal.credentials import hide_secrets


def set_up_logging(level: str = "info") -> None:
    """Send structlog and the standard library to stderr: for people on a terminal, else as JSON."""
    terminal = sys.stderr.isatty()
    shared: list[Any] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal),
        # As text, so that no renderer shows a frame's variables.
        structlog.processors.format_exc_info,
    ]
    renderer: Any = (
        structlog.dev.ConsoleRenderer(
            pad_event_to=20, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
        if terminal
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[*shared, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processor=renderer,
            foreign_pre_chain=[structlog.stdlib.add_logger_name, *shared, _without_secrets],
        )
    )
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    for chatty in ("httpx", "psycopg.pool"):  # a line for each request or checkout
        logging.getLogger(chatty).setLevel(max(logging.WARNING, logging.root.level))


def _without_secrets(_: object, __: str, event: EventDict) -> EventDict:
    for key in event.keys() & {"event", "exception"}:
        event[key] = hide_secrets(str(event[key]))
    return event
