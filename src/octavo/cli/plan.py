"""`octavo plan`"""

import json
from dataclasses import dataclass

from octavo.cli.parser import Parser
from octavo.planning import report
from octavo.planning.inputs import gather
from octavo.planning.planner import make_plan
from octavo.spec.flags import Flags, flag
from octavo.spec.options import EngineOptions
from octavo.spec.values import boolean


@dataclass(frozen=True)
class PlanOptions(Flags):
    json: bool = flag(False, boolean, "print one JSON object")


def run(prog: str, argv: list[str]) -> None:
    purpose = "Shows whether a model fits a device, present or not, from its config.json alone."
    own, options = Parser(prog, purpose, PlanOptions, EngineOptions).read(argv)
    _, inputs = gather(options, fresh=False)
    plan = make_plan(*inputs)
    summary = report.summarize(inputs, plan)
    report.log_notices(options, plan)
    print(json.dumps(summary, indent=2) if own.json else report.render(plan, summary))
