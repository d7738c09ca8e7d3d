"""`octavo run-batch`"""

import asyncio
import os
from dataclasses import dataclass

from octavo.cli.parser import Parser
from octavo.console import log
from octavo.server.batch.requests import Line, read_lines
from octavo.server.batch.results import Results
from octavo.server.batch.run import run_batch
from octavo.server.batch.settings import settings_of
from octavo.server.core.options import ApiOptions, ServedEngineOptions
from octavo.server.service import open_service
from octavo.spec import vllm_flags
from octavo.spec.errors import OctavoError, first_line
from octavo.spec.flags import Flags, flag
from octavo.spec.values import output_file, text


@dataclass(frozen=True)
class BatchOptions(Flags):
    input_file: str | None = flag(None, text, "requests, one JSON object on each line", "-i")
    output_file: str | None = flag(None, output_file, "where the results go", "-o")


def run(prog: str, argv: list[str]) -> None:
    sets = (BatchOptions, ApiOptions, ServedEngineOptions)
    purpose = "Answers a file in OpenAI's batch format."
    parser = Parser(prog, purpose, *sets, vllm=vllm_flags.RUN_BATCH)
    own, api, options = parser.read(argv)
    if not own.input_file or not own.output_file:
        parser.error("both -i and -o are needed")
    lines = read_lines(own.input_file, options.model)
    source = os.path.expanduser(own.input_file)
    if os.path.isfile(own.output_file) and os.path.samefile(source, own.output_file):
        parser.error("-i and -o are the same file")
    results = Results(own.output_file, lines, settings_of(api, options))
    results.announce()
    if len(results.done) < len(lines):  # else only their order is missing
        try:
            failure = asyncio.run(_answer(api, options, lines, results))
        except OSError as error:
            raise OctavoError(f"cannot run the batch: {first_line(error)}.") from None
        if len(results.done) < len(lines):
            log.error("Stopping: %s Run the command again to resume.", failure)
            raise SystemExit(1)
    results.finish()
    log.info("Wrote %d results to %s; %d failed", len(lines), own.output_file, results.failed)


async def _answer(
    api: ApiOptions, options: ServedEngineOptions, lines: list[Line], results: Results
) -> str | None:
    async with open_service(api, options) as service:
        await run_batch(service, lines, results)
        return service.dispatcher.failure
