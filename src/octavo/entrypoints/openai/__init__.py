"""The older name of the server."""
