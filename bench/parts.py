"""The processor time of each thing that a transfer must do, alone, in seconds for a GB."""

import mmap
import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

_CHUNK = 128 << 10
_WRITE = 4 << 20


def _cost(size: int, work: Callable[[], object]) -> float:
    start = time.thread_time()
    work()
    return (time.thread_time() - start) / size * 1e9


def read(files: Sequence[Path]) -> float:
    def work() -> None:
        buffer = bytearray(_CHUNK)
        for path in files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    return _cost(sum(file.stat().st_size for file in files), work)


def blake3(files: Sequence[Path]) -> float:
    """The time of `b3sum` outside the kernel, which leaves out its reading."""
    before = os.times().children_user
    subprocess.run(["b3sum", "--no-mmap", *files], check=True, stdout=subprocess.DEVNULL)
    return (os.times().children_user - before) / sum(f.stat().st_size for f in files) * 1e9


def aes_gcm(size: int) -> float:
    """By OpenSSL."""
    cipher = Cipher(algorithms.AES(os.urandom(16)), modes.GCM(os.urandom(12))).encryptor()
    plain, sealed = bytes(_CHUNK), bytearray(_CHUNK + 16)
    return _cost(size, lambda: [cipher.update_into(plain, sealed) for _ in range(size // _CHUNK)])


def tcp(size: int) -> tuple[float, float]:
    """Of the sender and the receiver, on one connection over loopback."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        server.accept()[0] as receiver,
        ThreadPoolExecutor(1) as pool,
    ):

        def send() -> None:
            chunk = os.urandom(_CHUNK)
            for _ in range(size // _CHUNK):
                sender.sendall(chunk)
            sender.shutdown(socket.SHUT_WR)

        def receive() -> None:
            buffer = bytearray(2 * _CHUNK)
            while receiver.recv_into(buffer):
                pass

        received = pool.submit(_cost, size, receive)
        return _cost(size, send), received.result()


def write(size: int, path: Path) -> float:
    """Past the page cache, and synced."""
    buffer = mmap.mmap(-1, 2 * _WRITE, mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    buffer.write(os.urandom(2 * _WRITE))

    def work() -> None:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT), "wb", 0) as file:
            os.posix_fallocate(file.fileno(), 0, size)
            for _ in range(size // _WRITE):
                file.write(memoryview(buffer)[:_WRITE])
            os.fsync(file.fileno())

    try:
        return _cost(size, work)
    finally:
        path.unlink()
