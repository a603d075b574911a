"""A relay on loopback that counts what passes, and can be cut, frozen or made to flip a bit."""

import contextlib
import socket
import threading

HOST = "127.0.0.2"


class Wire:
    def __init__(self, host, port=None):
        """It leads to `host`, by default to the port with the number of its own."""
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._target = (host, port or self.port)
        self.forth = self.back = self.flipped = 0
        self.freeze_at = None
        """Once this many bytes have gone forth, it freezes and is down, and this is None again."""
        self._flips_due = 0
        self._down = False
        self._ends, self._frozen = set(), set()
        self._lock, self._gate = threading.Lock(), threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Reset every connection, and every new one until `mend`."""
        self._down = True
        for end in self._ends.copy():
            _hang_up(end)

    def mend(self):
        self._down = False

    def freeze(self):
        """Today's connections carry nothing ever again, not even their close. New ones work."""
        self._frozen |= self._ends

    def held(self):
        """Within this context, what goes forth waits."""
        return self._gate

    def flip(self):
        """In the next large piece that goes forth."""
        with self._lock:
            self._flips_due += 1

    def close(self):
        _hang_up(self._listener)
        self._listener.close()
        self.cut()
        for end in self._frozen:
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._join, args=(near,), daemon=True).start()

    def _join(self, near):
        far = socket.socket()
        self._ends |= {near, far}
        if not self._down and far.connect_ex(self._target) == 0:
            for end in near, far:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=self._pump, args=(far, near, False), daemon=True)
            back.start()
            self._pump(near, far, True)
            back.join()
        for end in {near, far} - self._frozen:
            self._ends.discard(end)
            end.close()

    def _pump(self, source, sink, forth):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if forth:
                    with self._gate:
                        pass
                if source not in self._frozen:
                    sink.sendall(self._count(bytearray(data), forth))
        for end in {source, sink} - self._frozen:
            _hang_up(end)

    def _count(self, data, forth):
        with self._lock:
            self.forth += len(data) * forth
            self.back += len(data) * (not forth)
            if self.freeze_at and self.forth >= self.freeze_at:
                self._down = True
                self.freeze()
                self.freeze_at = None
            if forth and self.flipped < self._flips_due and len(data) > 8192:
                data[len(data) // 2] ^= 1
                self.flipped += 1
        return data


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
