"""Talking to the Temporal server."""
