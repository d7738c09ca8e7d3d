"""The OpenAI-compatible API, over HTTP or on a batch file."""
