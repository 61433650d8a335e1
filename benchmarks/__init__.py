"""Us and the peers, on the same work, in one run. `docs/performance.md` has the method."""
