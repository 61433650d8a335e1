"""What the workers run. Each piece of work leaves rows in `effects`, which the verdict counts."""
