"""The code that runs in the worker's activities."""
