"""`map`: a great many items, with no workflow for each.

The client cuts the items into shards, and stores each as a workflow whose start is put off. Then it
starts the map's own workflow, which starts a few shards at a time. A shard runs its items in one
activity, which reports their outcomes into the shard's history, where the client reads them.
"""
