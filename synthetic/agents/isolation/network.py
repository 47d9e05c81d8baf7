"""The network of a task with web tools. The kernel cannot tell a public address from a private one, so the sandbox
has no network at all, and the task's monitor looks up names and opens connections for it.

Each request has a socket pair of its own, so that the code's threads and processes need no lock.
"""

import contextlib
import json
import os
import socket
import threading
from typing import Any

from llm_foundry.synthetic.agents.toolbox.web import is_public

_MAX_MESSAGE_BYTES = 1 << 16
_ERRORS = {kind.__name__: kind for kind in (socket.gaierror, TimeoutError, PermissionError)}


def serve(gateway: socket.socket) -> None:
    """Answer a task's requests, in threads of its monitor. This returns at once."""

    def accept() -> None:
        while descriptors := socket.recv_fds(gateway, 1, 1)[1]:
            threading.Thread(target=_handle_request, args=descriptors, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def _handle_request(descriptor: int) -> None:
    with socket.socket(fileno=descriptor) as caller, contextlib.suppress(OSError):
        try:
            request = json.loads(caller.recv(_MAX_MESSAGE_BYTES))
            if "lookup" in request:
                return caller.sendall(json.dumps({"found": socket.getaddrinfo(*request["lookup"])}).encode())
            host, port = request["connect"]
            if not is_public(host):
                raise PermissionError(f"{host} is not a public address")
            with socket.create_connection((host, port), request["timeout"]) as connection:
                socket.send_fds(caller, [b"{}"], [connection.fileno()])
        except Exception as error:
            caller.sendall(json.dumps({"error": type(error).__name__, "arguments": error.args}, default=str).encode())


def patch_sockets(gateway: socket.socket) -> None:
    """In the task: send Python's lookups and connections through the monitor from now on."""

    def ask(**request: Any) -> tuple[Any, list[int]]:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                ours.sendall(json.dumps(request, default=bytes.decode).encode())
                socket.send_fds(gateway, [b"."], [theirs.fileno()])
            ours.settimeout(None)
            message, descriptors, *_ = socket.recv_fds(ours, _MAX_MESSAGE_BYTES, 1)
        if "error" in (answer := json.loads(message)):
            raise _ERRORS.get(answer["error"], OSError)(*answer["arguments"])
        return answer, descriptors

    def getaddrinfo(host: Any, port: Any, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0) -> list[Any]:
        found = ask(lookup=[host, port, family, type, proto, flags])[0]["found"]
        return [(socket.AddressFamily(a), socket.SocketKind(b), c, name, tuple(at)) for a, b, c, name, at in found]

    def gethostbyname(host: str) -> str:
        return str(getaddrinfo(host, None, socket.AF_INET)[0][4][0])

    def connect(self: socket.socket, address: tuple[Any, ...]) -> None:
        place = getaddrinfo(address[0], address[1], self.family, self.type)[0][4][:2]
        (connected,) = ask(connect=place, timeout=self.gettimeout() or None)[1]
        os.dup2(connected, self.fileno(), inheritable=False)
        os.close(connected)
        self.settimeout(self.gettimeout())  # whether it blocks is a property of the new descriptor

    vars(socket).update(getaddrinfo=getaddrinfo, gethostbyname=gethostbyname)
    socket.socket.connect = connect  # type: ignore[method-assign,assignment]
