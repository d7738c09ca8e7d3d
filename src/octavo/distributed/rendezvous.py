"""A listener that lets in only those who know a key, and that nobody else can hold up."""

import hmac
import selectors
import socket
import struct
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

KEY_BYTES = 32
_GREETING = struct.Struct(f"<{KEY_BYTES}sI")  # the key and a rank's index
_MOST_WAITING = 256


def greet(connection: socket.socket, key: bytes, index: int) -> socket.socket:
    connection.sendall(_GREETING.pack(key, index))
    return connection


def accept_ranks(
    listener: socket.socket,
    key: bytes,
    indices: Collection[int],
    check: Callable[[set[int]], Any] = lambda missing: None,
) -> dict[int, socket.socket]:
    """Waits for some ranks, and closes the listener. `check` may raise to give up on them."""
    admitted: dict[int, socket.socket] = {}
    waiting: dict[socket.socket, bytes] = {}  # the oldest first, with what each has sent

    def release(connection: socket.socket) -> None:
        selector.unregister(connection)
        greeting = waiting.pop(connection)
        shown, index = _GREETING.unpack(greeting) if len(greeting) == _GREETING.size else (b"", -1)
        if hmac.compare_digest(shown, key) and index in indices and index not in admitted:
            connection.setblocking(True)
            admitted[index] = connection
        else:
            connection.close()

    def hear(connection: socket.socket) -> None:
        data = b""
        with suppress(OSError):
            data = connection.recv(_GREETING.size - len(waiting[connection]))
        waiting[connection] += data
        if not data or len(waiting[connection]) == _GREETING.size:
            release(connection)

    def accept() -> None:
        with suppress(OSError):  # it has hung up already
            connection, _ = listener.accept()
            waiting[connection] = b""
            selector.register(connection, selectors.EVENT_READ)
        if len(waiting) > _MOST_WAITING:
            release(next(iter(waiting)))

    with listener, selectors.DefaultSelector() as selector:
        listener.setblocking(False)
        selector.register(listener, selectors.EVENT_READ)
        try:
            while missing := set(indices) - admitted.keys():
                check(missing)
                ready = {each.fileobj for each, _ in selector.select(0.2)}
                for connection in [each for each in waiting if each in ready]:
                    hear(connection)
                if listener in ready:
                    accept()
        except BaseException:
            for connection in admitted.values():
                connection.close()
            raise
        finally:
            for connection in waiting:
                connection.close()
    return admitted
