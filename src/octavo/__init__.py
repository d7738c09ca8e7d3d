"""Octavo: an LLM inference engine with a paged eight-bit KV cache.

The names in `__all__` are the Python API. Every other module is internal.
"""

from typing import TYPE_CHECKING, Any

from octavo.spec.errors import OctavoError
from octavo.spec.outputs import CompletionOutput, Logprob, RequestOutput
from octavo.spec.sampling import SamplingParams

if TYPE_CHECKING:
    from octavo.llm import LLM

__version__ = "0.1.0"
__all__ = ["LLM", "CompletionOutput", "Logprob", "OctavoError", "RequestOutput", "SamplingParams"]


def __getattr__(name: str) -> Any:
    # Commands that never load a model should not pay for importing the engine.
    if name == "LLM":
        from octavo.llm import LLM

        return LLM
    raise AttributeError(f"module 'octavo' has no attribute {name!r}")
