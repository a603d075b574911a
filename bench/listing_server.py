"""An S3 server that only lists: the synthetic keys, with a delay as of a distant bucket.

python -m bench.listing_server PORT SCALE DELAY
"""

import bisect
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from bench.synthetic_listing import Keys
from shotrelay.embedded.process import LOOPBACK, Service, free_port, listens

_PAGE = 1000
_AFTER_ALL = "\x7f"


@contextmanager
def serve(scale: float, delay: float, log: Path) -> Iterator[str]:
    """Yields its endpoint."""
    port = free_port()
    argv = [sys.executable, "-m", __name__, str(port), str(scale), str(delay)]
    with Service("the listing server", argv, log) as server:
        server.wait_until(lambda: listens(port))
        yield f"http://{LOOPBACK}:{port}"


def page(keys: Keys, query: dict[str, str]) -> str:
    prefix = query.get("prefix", "")
    start = int(query.get("continuation-token") or bisect.bisect_left(keys, prefix))
    end = bisect.bisect_left(keys, prefix + _AFTER_ALL)
    entries: list[str] = []
    while start < end and len(entries) < _PAGE:
        name, slash, _ = keys[start].removeprefix(prefix).partition("/")
        if slash and "delimiter" in query:
            entries.append(f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>")
            start = bisect.bisect_left(keys, f"{prefix}{name}/{_AFTER_ALL}")
            continue
        # A folder has either files or folders.
        stop = min(end, start + _PAGE)
        entries += (
            f"<Contents><Key>{key}</Key><LastModified>2024-04-01T00:00:00.000Z</LastModified>"
            f"<ETag>&quot;{etag}&quot;</ETag><Size>{size}</Size>"
            "<StorageClass>STANDARD</StorageClass></Contents>"
            for key, size, etag in keys.objects(start, stop)
        )
        start = stop
    more = f"<NextContinuationToken>{start}</NextContinuationToken>" if start < end else ""
    return (
        '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
        f"<EncodingType>url</EncodingType><IsTruncated>{str(bool(more)).lower()}</IsTruncated>"
        f"{more}{''.join(entries)}</ListBucketResult>"
    )


def main(port: int, keys: Keys, delay: float) -> None:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            due = time.monotonic() + delay
            body = page(keys, dict(parse_qsl(urlsplit(self.path).query))).encode()
            time.sleep(max(0, due - time.monotonic()))
            self.send_response_only(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    Server((LOOPBACK, port), Handler).serve_forever()


if __name__ == "__main__":
    main(int(sys.argv[1]), Keys(float(sys.argv[2])), float(sys.argv[3]))
