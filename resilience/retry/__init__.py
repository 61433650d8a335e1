"""`@resilient`, and the two hosts that carry its decisions out: a plain call, and Temporal."""
