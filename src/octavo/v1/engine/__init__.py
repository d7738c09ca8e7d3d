"""Paths from which vLLM scripts import."""
