"""The place from which vLLM scripts import sampling parameters."""

from octavo.spec.sampling import RequestOutputKind, SamplingParams, StructuredOutputsParams

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
