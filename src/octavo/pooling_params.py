"""The place from which vLLM scripts import these parameters."""

from octavo.spec.pooling_params import PoolingParams

__all__ = ["PoolingParams"]
