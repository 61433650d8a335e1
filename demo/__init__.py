"""`make demo`: the billing application, with PostgreSQL breaking under it."""
