"""Claims the server's address, before the model loads."""

import errno
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from octavo.server.core.options import HttpOptions
from octavo.spec.errors import OctavoError, first_line


@contextmanager
def claim(options: HttpOptions) -> Iterator[socket.socket]:
    _check_certificate(options)
    try:
        listener = _unix(options.uds) if options.uds else _tcp(options.host, options.port)
    except (OSError, UnicodeError) as error:
        where = options.uds or f"{options.host}:{options.port}"
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            flag = "--uds" if options.uds else "--port"
            raise OctavoError(f"{where} is in use. Free it, or pass another {flag}.") from None
        flags = "--uds" if options.uds else "--host and --port"
        raise OctavoError(
            f"cannot listen on {where}: {first_line(error)}. Check {flags}."
        ) from None
    try:
        yield listener
    finally:
        listener.close()
        if options.uds:
            Path(options.uds).unlink(missing_ok=True)


def address(listener: socket.socket, options: HttpOptions) -> str:
    if options.uds:
        return f"unix:{options.uds}"
    host, port = listener.getsockname()[:2]
    scheme = "https" if options.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _tcp(host: str, port: int) -> socket.socket:
    """Bound but not listening, so that probes are refused until the model is ready."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, kind, protocol, _, place = min(found, key=lambda each: each[0] != socket.AF_INET)
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # over a last run's connections
    listener.bind(place)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # or a second server could bind
    return listener


def _unix(path: str) -> socket.socket:
    if Path(path).is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(path) == errno.ECONNREFUSED:  # left by a server that was killed
                os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    return listener


def _check_certificate(options: HttpOptions) -> None:
    if options.ssl_certfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
        except OSError as error:
            raise OctavoError(
                f"cannot use --ssl-certfile and --ssl-keyfile: {first_line(error)}. "
                "Pass a certificate and its key as PEM files."
            ) from None
    elif options.ssl_keyfile:
        raise OctavoError("--ssl-keyfile needs --ssl-certfile.")
