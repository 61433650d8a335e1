"""An in-process queue for work that does not deserve a workflow."""
