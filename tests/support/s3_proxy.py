"""A proxy before the S3 server, which a test can make misbehave."""

import http.client
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

# moto routes no path that has a newline, so behind the proxy this sign stands in for one.
NEWLINE = "\u2424"


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def key(self):
        return unquote(self.target.partition("?")[0]).split("/", 2)[-1]

    @property
    def lists(self):
        return "list-type=" in self.target

    @property
    def downloads(self):
        return self.method == "GET" and not self.lists

    @property
    def start(self):
        """Of the range that it asks for."""
        return int(self.headers.get("range", "bytes=0-").removeprefix("bytes=").split("-")[0])


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes
    cut: bool = False
    """The connection ends after half of the body."""


def error(status, code):
    return Answer(status, {}, f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode())


def put_in_parts(s3, key, content):
    target = {"Bucket": s3.bucket, "Key": key}
    upload = s3.client.create_multipart_upload(**target)["UploadId"]
    part = s3.client.upload_part(**target, UploadId=upload, PartNumber=1, Body=content)
    parts = {"Parts": [{"ETag": part["ETag"], "PartNumber": 1}]}
    s3.client.complete_multipart_upload(**target, UploadId=upload, MultipartUpload=parts)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        answer = self.server.tamper(Request(self.command, self.path, headers, body))
        self.send_response_only(answer.status)
        length = {} if self.command == "HEAD" else {"content-length": len(answer.body)}
        for name, value in (answer.headers | length).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body[: len(answer.body) // 2] if answer.cut else answer.body)
        self.close_connection = answer.cut

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


class Proxy(ThreadingHTTPServer):
    """Set `tamper` to a function from a request to its answer. `forward` gives the true one."""

    request_queue_size = 512

    def __init__(self, upstream, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self._upstream = urlsplit(upstream).netloc
        self.mend()

    def mend(self):
        self.tamper = self.forward

    def forward(self, request):
        target = request.target.replace("%0A", quote(NEWLINE))
        headers = {name: value for name, value in request.headers.items() if name != "expect"}
        with closing(http.client.HTTPConnection(self._upstream)) as connection:
            connection.request(request.method, target, request.body, headers)
            response = connection.getresponse()
            body = response.read()
        # moto can't put this sign into the XML that says that a key is missing.
        if response.status == 500 and "\uffff" in request.key and request.method in ("GET", "HEAD"):
            return error(404, "NoSuchKey")
        if request.lists:
            body = body.replace(quote(NEWLINE).encode(), b"%0A")
        headers = {name.lower(): value for name, value in response.getheaders()}
        headers.pop("connection", None)
        headers.pop("transfer-encoding", None)
        return Answer(response.status, headers, body)

    def handle_error(self, *_):
        """Clients hang up in the middle of answers, when they are stopped."""


@contextmanager
def serve(upstream, tls=None):
    with Proxy(upstream, tls) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
