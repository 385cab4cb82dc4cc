"""A proxy on loopback that holds each request back for a while."""

import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


def relay(source: socket.socket, target: socket.socket, delay: float, see: Callable[[bytes], object] = len) -> None:
    """A request without a body arrives in one piece, and the next is sent only after the answer."""
    with suppress(OSError):
        while piece := source.recv(1 << 20):
            see(piece)
            time.sleep(delay)
            target.sendall(piece)
        target.shutdown(socket.SHUT_WR)


@contextmanager
def delaying(endpoint: str, seconds: float, see: Callable[[bytes], object] = len) -> Iterator[str]:
    """The endpoint of a proxy in front of `endpoint`. `see` is shown what clients send."""
    address = urlsplit(endpoint)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((address.hostname, address.port or 80)) as upstream:
                self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=relay, args=(self.request, upstream, seconds, see), daemon=True).start()
                relay(upstream, self.request, 0)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
