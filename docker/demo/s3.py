"""The demo's S3 server, with a synthetic archive shaped like LHD's. It holds it in memory."""

import logging
import signal

from moto.server import ThreadedMotoServer

from shotrelay.embedded import s3, synthetic
from shotrelay.embedded.process import LOOPBACK

BUCKET = "synthetic-lhd"
PORT = 9000


def main() -> None:
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    # Both servers hold the same objects. The public one opens last, so no scan sees half of them.
    private = ThreadedMotoServer(LOOPBACK, 0, verbose=False)
    private.start()
    local = s3.LocalS3.at(private.get_host_and_port()[1])
    local.make_public_bucket(BUCKET)
    for key, content in synthetic.archive():
        local.client.put_object(Bucket=BUCKET, Key=key, Body=content)
    private.stop()
    ThreadedMotoServer(port=PORT).start()
    signal.pause()


if __name__ == "__main__":
    main()
