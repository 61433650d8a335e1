"""The code that runs in Temporal's workflows. All of it is deterministic, and nothing else is."""
