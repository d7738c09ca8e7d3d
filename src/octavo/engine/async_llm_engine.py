"""`AsyncLLM` under vLLM's older name."""

from octavo.engine.async_llm import AsyncLLM

AsyncLLMEngine = AsyncLLM
