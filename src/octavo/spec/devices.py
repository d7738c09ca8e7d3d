"""The device table: what planning knows about each accelerator, and where it knows it from."""

from dataclasses import dataclass
from typing import NamedTuple

from octavo.spec.formats import Encoding

KIB, MIB, GIB = 2**10, 2**20, 2**30


@dataclass(frozen=True)
class Device:
    name: str
    backend: str
    memory_bytes: int
    threads: int = 1
    isa: str = "auto"  # on an accelerator, the compiler's target
    on_chip_bytes: int = 0  # that one kernel may use: shared memory, LDS, VMEM or a core's L2
    native: tuple[Encoding, ...] = ()  # what it multiplies without converting in software
    fp8: Encoding = Encoding.E4M3  # what `fp8` stands for
    free_bytes: int | None = None  # of a device that is present
    limit: str = ""  # what sets `memory_bytes`, if the hardware does not
    torch_bytes: int = 0  # that Transformers takes by importing PyTorch, where it is installed
    warnings: tuple[str, ...] = ()  # about how it came to be chosen

    @property
    def available_bytes(self) -> int:
        return self.memory_bytes if self.free_bytes is None else self.free_bytes

    @property
    def is_host(self) -> bool:
        """Whether its memory is the machine's, which all ranks and other programs share."""
        return self.backend in ("cpu", "reference")


class Chip(NamedTuple):
    """A device, with a key of `SOURCES` for each of its figures."""

    device: Device
    note: str
    memory_source: str
    on_chip_source: str
    native_source: str


SOURCES = {
    "nvidia-smi": "the total that nvidia-smi prints, from published readings; not read on the card",
    "cccl": "NVIDIA CCCL, cuda::arch_traits: shared memory of a multiprocessor, less the 1 KiB "
    "that is reserved from sm_80 on",
    "nvidia-sheet": "NVIDIA's data sheet for the card (Tensor Core formats); unchecked",
    "rocm": "ROCm documentation, Accelerator and GPU hardware specifications",
    "rdna3": "AMD's RDNA3 instruction set guide (a work-group may take half of the 128 KiB of LDS "
    "that the ROCm documentation lists); unchecked",
    "amd-sheet": "AMD's data sheet for the card; unchecked",
    "jax": "JAX, jax/_src/pallas/mosaic/tpu_info.py",
    "xla": "the usable HBM that XLA names when it runs out, from published reports",
    "libtpu": "the limit that libtpu 0.0.42 enforces when it compiles for the chip",
}

_F32, _BF16, _F16 = Encoding.FLOAT32, Encoding.BFLOAT16, Encoding.FLOAT16
_E4M3, _FNUZ, _E5M2, _INT8 = Encoding.E4M3, Encoding.E4M3FNUZ, Encoding.E5M2, Encoding.INT8
_NO_BF16 = (_F32, _F16, _INT8)
_NO_FP8 = (_F32, _BF16, _F16, _INT8)
_WITH_FP8 = (*_NO_FP8, _E4M3, _E5M2)

# KiB of shared memory for a block, by compute capability. Others get what every CUDA GPU has.
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227}
_SHARED_KIB |= {110: 227, 120: 99, 121: 99}


def nvidia(name: str, memory: int, capability: int, free: int | None = None) -> Device:
    native = _WITH_FP8 if capability >= 89 else _NO_FP8 if capability >= 80 else _NO_BF16
    shared = _SHARED_KIB.get(capability, 48) * KIB
    return Device(name, "gpu", memory, 1, f"sm_{capability}", shared, native, free_bytes=free)


def amd(name: str, memory: int, target: str, lds: int, free: int | None = None) -> Device:
    native: tuple[Encoding, ...] = _NO_BF16
    if target.startswith(("gfx95", "gfx12")):
        native = _WITH_FP8
    elif target.startswith("gfx94"):
        native = (*_NO_FP8, _FNUZ)
    elif target.startswith(("gfx908", "gfx90a", "gfx11")):
        native = _NO_FP8
    fp8 = _FNUZ if _FNUZ in native else _E4M3
    return Device(name, "gpu", memory, 1, target, lds, native, fp8, free)


def _nvidia(name: str, mib: int, capability: int, note: str = "") -> Chip:
    return Chip(nvidia(name, mib * MIB, capability), note, "nvidia-smi", "cccl", "nvidia-sheet")


def _amd(name: str, gib: int, target: str, note: str = "", lds_source: str = "rocm") -> Chip:
    return Chip(amd(name, gib * GIB, target, 64 * KIB), note, "rocm", lds_source, "amd-sheet")


def _tpu(
    target: str, gib: float, source: str, vmem_mib: int, *native: Encoding, note: str = ""
) -> Chip:
    fp8 = _E5M2 if target == "v6e" else _E4M3  # there e5m2 takes the fewest instructions
    formats = (_F32, _BF16, *native)
    device = Device(f"tpu-{target}", "tpu", int(gib * GIB), 1, target, vmem_mib * MIB, formats, fp8)
    return Chip(device, note, source, "libtpu", "jax")


CHIPS = {
    chip.device.name: chip
    for chip in (
        _nvidia("t4", 15360, 75),
        _nvidia("a100", 81920, 80, "the 80 GB model"),
        _nvidia("a100-40gb", 40960, 80),
        _nvidia("a10", 22731, 86),
        _nvidia("a10g", 23028, 86),
        _nvidia("l4", 23034, 89),
        _nvidia("l40s", 46068, 89),
        _nvidia("rtx4090", 24564, 89),
        _nvidia("rtx5090", 32607, 120),
        _nvidia("rtx-pro-6000", 97887, 120, "Blackwell"),
        _nvidia("h100", 81559, 90),
        _nvidia("h200", 143771, 90),
        _nvidia("b200", 183359, 100),
        _amd("mi50", 32, "gfx906", "the 32 GB model"),
        _amd("mi250", 64, "gfx90a", "one of a card's two dies"),
        _amd("mi300x", 192, "gfx942"),
        _amd("w7900", 48, "gfx1100", lds_source="rdna3"),
        _tpu("v4", 30.75, "xla", 16),
        _tpu("v5e", 15.75, "xla", 128, _INT8, _E5M2),
        _tpu("v5p", 95.74, "xla", 64, _INT8, _E5M2),
        _tpu("v6e", 31.25, "xla", 128, _INT8, _E5M2),
        _tpu("v7x", 94.75, "xla", 64, _E4M3, _E5M2, note="one of a chip's two cores"),
    )
}
