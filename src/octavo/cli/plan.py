"""`octavo plan`"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from octavo.backends.gpu import backend as gpu
from octavo.backends.tpu import backend as tpu
from octavo.cli.parser import Parser
from octavo.planning import report
from octavo.planning.inputs import gather
from octavo.planning.planner import make_plan
from octavo.planning.summary import summarize
from octavo.server.core.options import ApiOptions, HttpOptions
from octavo.spec import vllm_flags
from octavo.spec.errors import OctavoError
from octavo.spec.flags import Flags, flag
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Compiled, CompiledKernel, Plan
from octavo.spec.values import boolean

C = TypeVar("C", Compiled, CompiledKernel)


@dataclass(frozen=True)
class PlanOptions(Flags):
    json: bool = flag(False, boolean, "print one JSON object")
    compile: bool = flag(False, boolean, "compile for a GPU or TPU, and report the memory")


def run(prog: str, argv: list[str]) -> None:
    purpose = "Shows whether a model fits a device, present or not, without its weights."
    # The server's flags let a `serve` command or file be planned as it is.
    sets = (PlanOptions, EngineOptions, ApiOptions, HttpOptions)
    own, options, api, _ = Parser(prog, purpose, *sets, vllm=vllm_flags.SERVER).read(argv)
    _, inputs = gather(api.with_room(options), fresh=False)
    plan = make_plan(*inputs)
    summary = summarize(inputs, plan)
    kernels = []
    if own.compile and plan.device.backend == "gpu":
        kernels = _with_draft(gpu.compile_absent, plan)
    elif own.compile:
        summary["compiled"] = [each._asdict() for each in _with_draft(_compile_steps, plan)]
    report.log_notices(options, plan)
    if own.json:
        summary |= {"compiled": [each._asdict() for each in kernels]} if kernels else {}
        print(json.dumps(summary, indent=2))
    else:
        print(report.render(plan, summary), *report.kernel_table(kernels), sep="\n")
    if large := [each.name for each in kernels if each.on_chip_bytes > each.on_chip_limit_bytes]:
        raise OctavoError(
            f"the shared memory of {plan.device.name} is too small for {', '.join(large)}, as this "
            "version of Triton compiles it. Try another --kv-cache-dtype or --dtype."
        )


def _with_draft(compile: Callable[[Plan], list[C]], plan: Plan) -> list[C]:
    own, drafts = compile(plan), compile(plan.draft) if plan.draft else []
    return own + [each._replace(name=f"draft's {each.name}") for each in drafts]


def _compile_steps(plan: Plan) -> list[Compiled]:
    if plan.device.is_host:
        raise OctavoError(
            f"--compile is for GPUs and TPUs, and the device is {plan.device.name}. Pass one, such "
            "as --device h100 or tpu-v6e, or leave --compile out."
        )
    return tpu.compile_absent(replace(plan, interpret=False))
