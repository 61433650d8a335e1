"""The billing application's work: everything that touches the database."""
