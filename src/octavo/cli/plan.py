"""`octavo plan`"""

import json
from dataclasses import dataclass

from octavo.cli.parser import Parser
from octavo.planning import report
from octavo.planning.inputs import gather
from octavo.planning.planner import make_plan
from octavo.server.options import ApiOptions, HttpOptions
from octavo.spec.flags import Flags, flag
from octavo.spec.options import EngineOptions
from octavo.spec.values import boolean


@dataclass(frozen=True)
class PlanOptions(Flags):
    json: bool = flag(False, boolean, "print one JSON object")


def run(prog: str, argv: list[str]) -> None:
    purpose = "Shows whether a model fits a device, present or not, from its config.json alone."
    # The server's flags change nothing, and let a `serve` command or file be planned as it is.
    sets = (PlanOptions, EngineOptions, ApiOptions, HttpOptions)
    own, options, _, _ = Parser(prog, purpose, *sets).read(argv)
    _, inputs = gather(options, fresh=False)
    plan = make_plan(*inputs)
    summary = report.summarize(inputs, plan)
    report.log_notices(options, plan)
    print(json.dumps(summary, indent=2) if own.json else report.render(plan, summary))
