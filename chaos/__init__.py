"""`make chaos`: mixed work on three workers, under random faults, judged from the database."""
