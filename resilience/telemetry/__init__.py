"""What the library tells the outside world, and what it must not."""

import structlog

log: structlog.typing.FilteringBoundLogger = structlog.get_logger("resilience")
