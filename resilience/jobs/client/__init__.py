"""The code that runs in the caller's process: `Jobs`, `SyncJobs` and their handles."""
