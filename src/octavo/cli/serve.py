"""`octavo serve`"""

import asyncio

from octavo.cli.parser import Parser
from octavo.server.core import listen
from octavo.server.core.options import ApiOptions, HttpOptions, ServedEngineOptions


def run(prog: str, argv: list[str]) -> None:
    sets = (HttpOptions, ApiOptions, ServedEngineOptions)
    http, api, options = Parser(prog, "Runs an OpenAI-compatible server.", *sets).read(argv)
    with listen.claim(http) as listener:
        from octavo.server.http import serve  # slow, so after the flags are checked

        if not asyncio.run(serve(listener, http, api, options)):
            raise SystemExit(1)
