"""vLLM's older names for commands."""
