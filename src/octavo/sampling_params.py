"""The place from which vLLM scripts import sampling parameters."""

from octavo.spec.sampling import SamplingParams

__all__ = ["SamplingParams"]
