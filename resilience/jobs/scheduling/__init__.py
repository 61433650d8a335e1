"""Schedules as Temporal stores them: those that are declared, and those made at run time."""
