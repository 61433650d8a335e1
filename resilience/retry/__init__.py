"""`@resilient`, and the host of a plain call."""
