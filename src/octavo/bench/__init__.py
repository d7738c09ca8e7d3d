"""Benchmarks, with the flags and result keys of vLLM's."""
