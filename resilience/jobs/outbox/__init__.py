"""The table of enqueued jobs, and the relay that starts them."""
