"""One attempt at any work, as a pipeline that returns an outcome. It knows no server."""
