"""The local Temporal and PostgreSQL servers behind `--local` and `LocalStack`."""
