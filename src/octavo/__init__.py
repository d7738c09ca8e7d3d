"""Octavo: an LLM inference engine with a paged KV cache of eight or four bits.

The names in `__all__` are the Python API. Some are also found under vLLM's paths.
"""

import importlib
from typing import TYPE_CHECKING, Any

from octavo.inputs import TextPrompt, TokensPrompt
from octavo.spec.errors import OctavoError
from octavo.spec.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from octavo.spec.pooling_params import PoolingParams
from octavo.spec.sampling import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from octavo.engine.arg_utils import AsyncEngineArgs, EngineArgs
    from octavo.engine.async_llm import AsyncLLM
    from octavo.engine.async_llm_engine import AsyncLLMEngine
    from octavo.llm import LLM

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "Logprob",
    "OctavoError",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "TextPrompt",
    "TokensPrompt",
]

# Commands that never load a model should not pay for importing the engine.
_LAZY = {
    "LLM": "llm",
    "AsyncEngineArgs": "engine.arg_utils",
    "AsyncLLM": "engine.async_llm",
    "AsyncLLMEngine": "engine.async_llm_engine",
    "EngineArgs": "engine.arg_utils",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(f"octavo.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'octavo' has no attribute {name!r}")
