"""The place from which vLLM scripts import what names an adapter."""
