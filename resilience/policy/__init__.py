"""Pure decisions: is an error transient, how long to wait, retry or give up."""
