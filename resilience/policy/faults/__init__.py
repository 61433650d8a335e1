"""What kind of fault an error is. No client library is imported, and no error makes these raise."""

from resilience.policy.faults.http import retry_after
from resilience.policy.faults.postgres import is_database_error, sqlstate
from resilience.policy.faults.reading import causes
from resilience.policy.faults.verdict import is_cancellation, is_transient, service_fault

__all__ = [
    "causes",
    "is_cancellation",
    "is_database_error",
    "is_transient",
    "retry_after",
    "service_fault",
    "sqlstate",
]
