"""Runs the routes on uvicorn until a signal comes or the engine dies."""

import asyncio
import gc
import logging
import signal
import socket
from functools import partial

import uvicorn

from octavo.console import log
from octavo.server.app import make_app
from octavo.server.core import limits, listen
from octavo.server.core.connections import Server
from octavo.server.core.options import ApiOptions, HttpOptions, ServedEngineOptions
from octavo.server.service import open_service

_LAST_WORDS_SECONDS = 3  # for errors to reach the clients whose requests were given up


async def serve(
    listener: socket.socket, http: HttpOptions, api: ApiOptions, options: ServedEngineOptions
) -> bool:
    """Returns whether the engine lived to the end."""
    async with open_service(api, options) as service:
        for library in ("uvicorn", "asyncio"):
            logging.getLogger(library).handlers = log.handlers
        config = uvicorn.Config(
            make_app(service, http),
            ws="none",
            h11_max_incomplete_event_size=limits.HEADER_BYTES,
            lifespan="off",
            log_config=None,
            log_level=http.uvicorn_log_level,
            access_log=not http.disable_uvicorn_access_log,
            ssl_keyfile=http.ssl_keyfile,
            ssl_certfile=http.ssl_certfile,
            timeout_keep_alive=75,  # longer than clients keep theirs, so that they close first
            timeout_graceful_shutdown=http.shutdown_timeout + _LAST_WORDS_SECONDS,
        )
        give_up = partial(service.dispatcher.fail_all, "the server is stopping. Try again.")
        server = Server(config, listener, service.budget, http.shutdown_timeout, give_up)
        # uvicorn raises a signal again once it has drained, for the handler that it found.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        gc.freeze()  # or each full collection walks all that the libraries have loaded
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen(config.backlog)
        local = not http.uds and http.host == HttpOptions().host
        log.info(
            "Serving %s at %s%s",
            ", ".join(map(repr, service.model.names)),
            listen.address(listener, http),
            " (to other machines too with --host 0.0.0.0)" if local else "",
        )
        serving = asyncio.create_task(server.serve(sockets=[]))
        await asyncio.wait([serving, service.dispatching], return_when=asyncio.FIRST_COMPLETED)
        if serving.done():
            serving.result()
            return not service.dispatcher.failure
        service.dispatching.result()
        log.error("Stopping: %s", service.dispatcher.failure)
        server.should_exit = True
        await asyncio.wait([serving], timeout=_LAST_WORDS_SECONDS)
        return False
