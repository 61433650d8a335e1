"""`make demo`: the billing application, with PostgreSQL and its payment provider breaking under it."""
