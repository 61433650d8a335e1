"""Schedules and units: when work runs, and in what order."""
