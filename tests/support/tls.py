"""Certificates, and an S3 server behind TLS and behind an HTTP proxy."""

import select
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support import s3_proxy


def certificate(path, host="127.0.0.1", issuer=None, is_ca=True, days=1):
    """Writes it with its key, and returns both."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string(f"CN={path.name}")
    made = x509.CertificateBuilder(
        issuer[0].subject if issuer else name,
        name,
        key.public_key(),
        x509.random_serial_number(),
        now - timedelta(days=2),
        now + timedelta(days=days),
    )
    made = made.add_extension(x509.BasicConstraints(is_ca, None), True)
    made = made.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ip_address(host))]), False
    )
    made = made.sign(issuer[1] if issuer else key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(made.public_bytes(pem) + secret)
    return made, key


@contextmanager
def secured(upstream, path, newest=ssl.TLSVersion.TLSv1_3):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(path)
    tls.maximum_version = newest
    with s3_proxy.serve(upstream, tls) as proxy:
        yield proxy


class Tunnel(socketserver.StreamRequestHandler):
    """An HTTP proxy that takes every CONNECT to the same port on loopback."""

    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n"))
        self.server.heads.append(head)
        with socket.create_connection(("127.0.0.1", self.server.target)) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {self.connection: far, far: self.connection}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(2**16):
                other[ready].sendall(data)


@contextmanager
def tunnel_to(port):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as tunnel:
        tunnel.heads, tunnel.target, tunnel.daemon_threads = [], port, True
        tunnel.url = f"http://me:word@127.0.0.1:{tunnel.server_address[1]}"
        threading.Thread(target=tunnel.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield tunnel
        finally:
            tunnel.shutdown()
