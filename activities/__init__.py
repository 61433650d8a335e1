"""The billing application's work: everything that touches the database or the payment provider."""
