"""Checks the GPU back end against the reference, measures it, and writes one JSON report.

    python benchmarks/gpu.py [PART ...] [--json FILE]

It runs offline from a checkout that need not be built, with only PyTorch, Triton, NumPy, ml_dtypes
and safetensors. `--smoke` tries it without a GPU, interpreted and tiny; those figures mean nothing.
"""

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:1] = [str(ROOT / "src"), str(ROOT / "tests"), str(ROOT)]  # `gpu` is the tests' folder
PARTS = ("checks", "limits", "decode", "prefill", "matmul", "experts", "models", "host")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--json", type=Path, default=Path("gpu.json"), help="default: gpu.json")
    parser.add_argument("--seconds", type=float, default=460, help="what is left then is not run")
    parser.add_argument("--smoke", action="store_true", help="try the script without a GPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if not 0 < arguments.seconds <= 86400:
        parser.error("--seconds must be above 0 and at most 86400")
    if arguments.smoke:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["OMP_NUM_THREADS"] = "1"  # jobs run side by side
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # which leaves this process free to fork

    import torch

    from benchmarks.gpu_report import checks, experts, host, kernels, models
    from benchmarks.gpu_report.jobs import Report

    parts = arguments.parts or PARTS
    if not (arguments.smoke or torch.cuda.is_available() or parts == ["host"]):
        parser.error("PyTorch sees no GPU. To try the script without one, pass --smoke")
    try:
        report = Report(arguments.json, arguments.seconds)
    except OSError as error:
        parser.error(f"cannot write {arguments.json}: {error.strerror}")
    together = list(checks.jobs(arguments.smoke)) if "checks" in parts else []
    timed = [job for each in (kernels, experts, models, host) for job in each.jobs(arguments.smoke)]
    timed = [job for job in timed if job.part in parts]
    report.run(together + [job.compilation() for job in reversed(timed) if job.compiles], timed)
    return report.conclude()


if __name__ == "__main__":
    sys.exit(main())
