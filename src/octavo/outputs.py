"""The place from which vLLM scripts import results."""

from octavo.spec.outputs import CompletionOutput, Logprob, RequestOutput

__all__ = ["CompletionOutput", "Logprob", "RequestOutput"]
