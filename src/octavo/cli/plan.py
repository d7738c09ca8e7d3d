"""`octavo plan`"""

import json
from dataclasses import dataclass, replace

from octavo.backends.tpu.backend import compile_absent
from octavo.cli.parser import Parser
from octavo.planning import report
from octavo.planning.inputs import gather
from octavo.planning.planner import make_plan
from octavo.server.options import ApiOptions, HttpOptions
from octavo.spec.errors import OctavoError
from octavo.spec.flags import Flags, flag
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Compiled, Plan
from octavo.spec.values import boolean


@dataclass(frozen=True)
class PlanOptions(Flags):
    json: bool = flag(False, boolean, "print one JSON object")
    compile: bool = flag(False, boolean, "compile the step for a TPU, and report its memory")


def run(prog: str, argv: list[str]) -> None:
    purpose = "Shows whether a model fits a device, present or not, from its config.json alone."
    # The server's flags change nothing, and let a `serve` command or file be planned as it is.
    sets = (PlanOptions, EngineOptions, ApiOptions, HttpOptions)
    own, options, _, _ = Parser(prog, purpose, *sets).read(argv)
    _, inputs = gather(options, fresh=False)
    plan = make_plan(*inputs)
    summary = report.summarize(inputs, plan)
    if own.compile:
        summary["compiled"] = [each._asdict() for each in _compile(plan)]
    report.log_notices(options, plan)
    print(json.dumps(summary, indent=2) if own.json else report.render(plan, summary))


def _compile(plan: Plan) -> list[Compiled]:
    if plan.device.backend != "tpu":
        raise OctavoError(
            f"--compile is for TPUs, and the device is {plan.device.name}. Pass a TPU, such as "
            "--device tpu-v6e, or leave --compile out."
        )
    return compile_absent(replace(plan, interpret=False))
