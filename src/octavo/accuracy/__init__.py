"""Measures what quantization costs a model, and chooses formats by it."""
