"""Runs a job through real faults, on servers of its own."""

from resilience.drill.faults import FAULTS, Fault
from resilience.drill.harness import Harness
from resilience.drill.report import Timeline, Verdict
from resilience.drill.run import Drill
from resilience.drill.worker_process import WorkerProcess

__all__ = ["FAULTS", "Drill", "Fault", "Harness", "Timeline", "Verdict", "WorkerProcess"]
