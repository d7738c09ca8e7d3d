"""Chooses the number formats of the weights."""

from octavo.quantization.weight_formats import AT_LOAD, with_formats
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding
from octavo.spec.options import EngineOptions
from octavo.spec.weights import Quantization

_OTHER_HALF = {Encoding.BFLOAT16: Encoding.FLOAT16, Encoding.FLOAT16: Encoding.BFLOAT16}


def weights_dtype(name: str, config: ModelConfig, device: Device) -> Encoding:
    if name != "auto":
        return Encoding(name)
    half = Encoding.BFLOAT16 if config.stored_dtype is Encoding.FLOAT32 else config.stored_dtype
    return half if device.is_host or half in device.native else _OTHER_HALF[half]


def quantization(options: EngineOptions, config: ModelConfig) -> Quantization | None:
    asked, stored = options.quantization, config.quantization
    if asked == "modelopt":  # which writes two formats
        asked = stored.method if stored and stored.method == "modelopt_fp4" else "fp8"
    if asked not in ((None, stored.method) if stored else (None, *AT_LOAD)):
        has = f"weights quantized with {stored.method}" if stored else "no quantized weights"
        fix = "" if stored else f", or pass one of {', '.join(AT_LOAD)} to quantize at load"
        raise OctavoError(
            f"--quantization is {options.quantization}, but {options.model} has {has}. "
            f"Leave it out{fix}."
        )
    return with_formats(config, asked, options.tensor_parallel_size).quantization
