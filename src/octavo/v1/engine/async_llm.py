"""The place from which vLLM scripts import `AsyncLLM`."""

from octavo.engine.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
