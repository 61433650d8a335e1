"""The billing application's workflows."""
