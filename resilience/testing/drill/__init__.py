"""Runs a job through real faults, on servers of its own."""

from resilience.testing.drill.faults import FAULTS, Fault
from resilience.testing.drill.rig import Rig
from resilience.testing.drill.run import Drill
from resilience.testing.drill.timeline import Timeline
from resilience.testing.drill.verdict import Verdict
from resilience.testing.drill.worker_process import WorkerProcess

__all__ = ["FAULTS", "Drill", "Fault", "Rig", "Timeline", "Verdict", "WorkerProcess"]
