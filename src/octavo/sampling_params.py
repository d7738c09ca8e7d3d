"""The place from which vLLM scripts import sampling parameters."""

from octavo.spec.sampling import SamplingParams, StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
