"""A TCP proxy on loopback that does to a link what networks do."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, port, flip_at=()):
        """`flip_at` are places in all that the dialling end sends, over all connections."""
        self.carried = 0
        self.sample = b""
        self.silent = False
        self._target = port
        self._flip_at = sorted(flip_at)
        self._lock = threading.Lock()
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def hang_up(self):
        with self._lock:
            sockets, self._sockets = self._sockets, []
        for each in sockets:
            _shut(each)
            each.close()

    def close(self):
        _shut(self._listener)
        self._listener.close()
        self.hang_up()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._target))
                with self._lock:
                    self._sockets += near, far
                for ends in (near, far, True), (far, near, False):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink, forth):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not self.silent:
                    sink.sendall(self._meddle(bytearray(data)) if forth else data)
        _shut(source)
        _shut(sink)

    def _meddle(self, data):
        with self._lock:
            while self._flip_at and self._flip_at[0] < self.carried + len(data):
                data[self._flip_at.pop(0) - self.carried] ^= 0x10
            self.carried += len(data)
            if len(self.sample) < 1 << 20:
                self.sample += data
        return data


def _shut(each):
    with contextlib.suppress(OSError):
        each.shutdown(socket.SHUT_RDWR)
