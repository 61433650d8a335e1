"""Locks, connections and commit-once transactions on PostgreSQL."""
