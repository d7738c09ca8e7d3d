"""`octavo serve`"""

import asyncio

from octavo.cli.parser import Parser
from octavo.server.core import listen
from octavo.server.core.options import ApiOptions, HttpOptions, ServedEngineOptions
from octavo.spec import vllm_flags


def run(prog: str, argv: list[str]) -> None:
    sets = (HttpOptions, ApiOptions, ServedEngineOptions)
    parser = Parser(prog, "Runs an OpenAI-compatible server.", *sets, vllm=vllm_flags.SERVER)
    http, api, options = parser.read(argv)
    with listen.claim(http) as listener:
        from octavo.server.http import serve  # slow, so after the flags are checked

        if not asyncio.run(serve(listener, http, api, options)):
            raise SystemExit(1)
