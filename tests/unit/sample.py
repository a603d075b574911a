"""A configuration that tests vary."""

from shotrelay.config import load

SAMPLE = """\
[sources.lhd]
url = "s3://bucket/prefix/"
layout = "lhd"
origin = "tokyo"
replicate_to = ["rec"]
campaigns = "7, 19-21"

[sites.tokyo]
spool = "spool/"

[sites.rec]
ssh = "dtn@rec.invalid:2222"
spool = "~/spool"
store = "/archive/"

[[links]]
from = "tokyo"
to = "rec"
rate = "8Gbps"
"""


def loaded(tmp_path, text):
    path = tmp_path / "shotrelay.toml"
    path.write_bytes(text.encode())
    return load(path)
