"""The configuration reads as people type and save it, and a fault gets one line."""

import copy
import functools
import itertools
import json
import operator
import os
import re
import subprocess
import sys
import tomllib
from datetime import date, time, timedelta
from importlib.resources import files
from pathlib import Path

import pytest
import tomli_w

from shotrelay.config import Source, fields
from shotrelay.config.units import parse_campaigns, parse_duration, parse_rate, parse_size
from shotrelay.errors import UsageError
from shotrelay.sources.s3 import Bucket
from tests import CHECKOUT
from tests.support.world import SHOTRELAY
from tests.unit.sample import SAMPLE, loaded


@pytest.mark.parametrize("saved", [SAMPLE, "\ufeff" + SAMPLE, SAMPLE.replace("\n", "\r\n")])
def test_it_reads_the_same_however_it_was_saved(tmp_path, saved):
    config = loaded(tmp_path, saved)

    assert config.sources["lhd"].url == "s3://bucket/prefix"
    assert config.sources["lhd"].campaigns == {"7", "19", "20", "21"}
    assert config.sites["tokyo"].spool == f"{tmp_path}/spool"
    assert (config.sites["rec"].spool, config.sites["rec"].store) == ("~/spool", "/archive")
    assert (config.state_dir, config.links[0].rate) == (tmp_path / "state", 8 * 10**9)


def test_a_tilde_on_this_machine_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")

    config = loaded(tmp_path, SAMPLE.replace('"spool/"', '"~/fast"'))

    assert config.sites["tokyo"].spool == "/home/someone/fast"


@pytest.mark.parametrize(
    "typed",
    [
        *("8Gbps", "8 Gbit/s", "8gbps", "1GB/s", "8 Gb/s", "8000 Mbps", "\uff18\u00a0Gbps"),
        *("8gbit", "8 Gbit / s", "8 GBIT/S", "1 GByte per second"),
    ],
)
def test_rates(typed):
    assert parse_rate(typed) == 8 * 10**9


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("32 GiB", 32 * 2**30),
        ("1.5TB", 15 * 10**11),
        ("64gb", 64 * 10**9),
        ("512 B", 512),
        ("1 GIB", 2**30),
    ],
)
def test_sizes(typed, size):
    assert parse_size(typed) == size


@pytest.mark.parametrize("typed", ["90min", "1.5 Hours", "1h30m", "1H 30MIN", "\uff19\uff10 min"])
def test_durations(typed):
    assert parse_duration(typed) == timedelta(minutes=90)


@pytest.mark.parametrize(
    ("parse", "typed"),
    [
        (parse_rate, typed)
        for typed in (8, "8", "8G", "8GB", "8 GBPS", "8 GB/S", "0Gbps", "1,5Gbps", True)
    ]
    + [(parse_size, typed) for typed in (64, "64G", "64Gb", "1,000GB", "-1GB", "big", "64iB")]
    + [(parse_duration, typed) for typed in (60, "60", "3M", "3 months", "1y", "1h30", "1,5h")]
    + [(parse_campaigns, typed) for typed in ("21-19", "", [], 7.5, True, "1-999999999")],
)
def test_what_is_ambiguous_is_refused(parse, typed):
    with pytest.raises(ValueError, match=r"write|unit|range"):
        parse(typed)


@pytest.mark.parametrize(
    "typed", ["7-8", "7,8", " 07 , 8 ", [7, 8], ["7", 8], "7 \u2013 8", "7 to 8", "7\u22128"]
)
def test_campaigns(typed):
    assert parse_campaigns(typed) == {"7", "8"}


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("replicate_to", "replicate_too", "sources.lhd.replicate_too: .*did you mean replicate_to"),
        ("origin", "orign", "sources.lhd.orign: .*did you mean origin"),
        ("[sites.rec]", "[site.rec]", "site: .*did you mean sites"),
        ('["rec"]', '["reck"]', "sources.lhd.replicate_to: .*did you mean rec"),
        ('["rec"]', '["tokyo"]', "sources.lhd.replicate_to: tokyo has no store"),
        ('from = "tokyo"\nto = "rec"', 'from = "rec"\nto = "tokyo"', "replicate_to: no route"),
        ('"8Gbps"', "8", r"links\[0\].rate: .*unit"),
        ('rate = "8Gbps"', "", r"links\[0\].rate: .*required"),
        ('"8Gbps"', "8Gbps", "isn't valid TOML: .*line 19"),
        ('"8Gbps"', "\u201c8Gbps\u201d", "line 19, rate: .*curly quotes"),
        ('"8Gbps"', '"8Gbps', "line 19, rate: .*two straight quotes"),
        ('"8Gbps"', "", "line 19, rate: give it a value"),
        ('"8Gbps"', '"8Gbps"\nrate = "1Gbps"', "line 20, rate: .*twice"),
        ('"8Gbps"', '"8Gbps"\nencrypt = False', "line 20, encrypt: .*lower case"),
        ('"8Gbps"', '"1,5Gbps"', r"links\[0\].rate: the comma"),
        ('rate = "', 'rate: "', "line 19, rate: .*key = value"),
        ("rate =", "rate\u00a0=", r"line 19, rate: .*U\+00A0"),
        ('["rec"]', "[rec]", "line 5, replicate_to: write a list"),
        ("[sites.rec]", "[sites.tokyo]", r"line 11, \[sites.tokyo\]: .*twice"),
        ("[sites.rec]", "[sites.rec", r"line 11, \[sites.rec: .*heading"),
        ("[sites.rec]", "[[sites.rec]]", "sites.rec: .*single brackets"),
        ('"spool/"', r'"D:\spool"', "line 9, spool: .*single quotes"),
        ('"spool/"', r"'D:\spool'", "sites.tokyo.spool: write a Linux path"),
        ('"spool/"', '"dtn@tokyo:/spool"', "sites.tokyo.spool: .*the site's ssh"),
        ('"spool/"', '"$HOME/spool"', r"sites.tokyo.spool: \$HOME isn't expanded"),
        ('"spool/"', '"~no-such-user/spool"', "sites.tokyo.spool: .*not a user's home"),
        ('"spool/"', '["a", "b"]', "sites.tokyo.spool: write one value"),
        ('"spool/"', '" "', "sites.tokyo.spool: it is empty"),
        ('"spool/"', '"spool"\nstate_dir = "s"', "sites.tokyo.state_dir: .*goes at the top"),
        ('"spool/"', '"spool"\nport = 74400', "sites.tokyo.port: write 65535 or less"),
        (
            '"spool/"',
            '"spool"\nstore_format = "Volume"',
            "store_format: .*write 'files' or 'volumes'",
        ),
        ('"spool/"', '"spool"\n"a\\nb" = 1', r"sites.tokyo.a\\nb: unknown key"),
        ('"~/spool"', '"~/../spool"', "sites.rec.spool: .*starts with /"),
        ("s3://bucket/prefix/", "s3:/bucket", "sources.lhd.url: .*after s3://"),
        ("s3://bucket/prefix/", "s3://bucket/prefix/*", r"sources.lhd.url: .*remove the \*"),
        ('layout = "lhd"', 'endpoint_url = "http://host:port"', "sources.lhd.endpoint_url: "),
        (
            'layout = "lhd"',
            'schedule = "0 2 30 2 *"',
            "sources.lhd.schedule: .*impossible date",
        ),
        ('layout = "lhd"', 'timezone = "paris"', "sources.lhd.timezone: .*Europe/Paris"),
        ("[sources.lhd]", '[audit]\nperiod = "3M"\n[sources.lhd]', "audit.period: .*months"),
        ("[sources.lhd]", 'state_dir = ""\n[sources.lhd]', "state_dir: it is empty"),
        ("[sources.lhd]", 'catalog = " "\n[sources.lhd]', "catalog: it is empty"),
        (SAMPLE, "# nothing\n", "is empty"),
        ("[[links]]", "[links]", r"links: .*double brackets"),
        ('rate = "8Gbps"', 'rate = "8Gbps"\nengine = "ftp"', r"links\[0\].engine: .*rsync"),
        ('rate = "8Gbps"', 'rate = "8Gbps"\nengine = "command"', r"links\[0\].command: "),
        ('rate = "8Gbps"', 'paths = [{form = "a"}]', r"links\[0\].paths\[0\].form: .*mean from"),
        ('"lhd"\norigin', '"plain"\norigin', "sources.lhd.campaigns: .*layout"),
        (
            'rate = "8Gbps"',
            'rate = "8Gbps"\ntimetable = [{rate = "1Gbps"}]',
            r"links\[0\].timezone: ",
        ),
        ('rate = "8Gbps"', 'timetable = [{days = "Mo"}]', r"links\[0\].timetable\[0\].days: "),
        ('layout = "lhd"', "egress_price = 0.09", "sources.lhd.egress_price: .*USD/GB"),
        ('"7, 19-21"', '"7 19"', "sources.lhd.campaigns: .*numbers"),
        ('layout = "lhd"', 'schedule = "nightly"', "sources.lhd.schedule: .*cron"),
        ('layout = "lhd"', 'timezone = "Tokyo"', "sources.lhd.timezone: "),
        ("s3://bucket/prefix/", "s3://", "sources.lhd.url: .*no bucket"),
        ("s3://bucket/prefix/", "https://bucket", "sources.lhd.url: .*endpoint_url"),
        ("s3://bucket/prefix/", ".", "sites.tokyo.spool: .*inside sources.lhd.url"),
        ('"~/spool"', '"spool"', "sites.rec.spool: .*starts with /"),
        ('"/archive/"', '"~/spool/store"', "sites.rec.store: .*inside sites.rec.spool"),
        ("dtn@rec.invalid:2222", "-oProxyCommand=x", "sites.rec.ssh: "),
        ("[sources.lhd]", '[sources."a/b"]', "sources.a/b: a name"),
        ("[sources.lhd]", 'catalog = "sqlite://x"\n[sources.lhd]', "catalog: .*PostgreSQL URL"),
    ],
)
def test_a_fault_gets_one_line_that_names_the_key(tmp_path, old, new, line):
    assert old in SAMPLE
    with pytest.raises(UsageError, match=line) as error:
        loaded(tmp_path, SAMPLE.replace(old, new))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("typed", ['"640"', '"0640"', '"0o640"', "640", "0o640", '" 640 "'])
def test_a_store_mode_reads_as_people_type_it(tmp_path, typed):
    text = SAMPLE.replace('store = "', f'store_mode = {typed}\nstore_group = 100\nstore = "')

    site = loaded(tmp_path, text).sites["rec"]

    assert (site.store_mode, site.store_group) == (0o640, "100")


@pytest.mark.parametrize(
    ("keys", "line"),
    [
        ('store = "/a"\nstore_mode = "2750"', "store_mode: .*three octal digits"),
        ('store = "/a"\nstore_mode = "040"', "store_mode: .*owner"),
        ('store = "/a"\nstore_group = "a:b"', "store_group: .*name or number"),
        ('store = "/a"\nstore_region = "eu-west-3"', "store_region: .*s3://"),
        ('store = "s3://copies"\nstore_mode = "640"', "store_mode: .*policy"),
        ('store = "s3://"', "store: .*no bucket"),
        ('store = "s3://copies/a//b"', "store: .*prefix"),
        ('store = "https://copies"', "store: .*store_endpoint_url"),
        ('store = "S3://bucket/prefix/copies/"', "store: .*inside sources.lhd.url"),
    ],
)
def test_a_store_that_cannot_work_is_refused(tmp_path, keys, line):
    with pytest.raises(UsageError, match=f"sites.rec.{line}"):
        loaded(tmp_path, SAMPLE.replace('store = "/archive/"', keys))


@pytest.mark.slow
def test_no_value_of_any_key_ends_in_a_traceback(tmp_path):
    odd = ["", "\0", "a\nb", "~x", "9" * 5000, "(", -1, 2**63 - 1, float("nan"), True]
    odd += [date(2025, 1, 1), time(8), [], [[1]], ["a", 1], {}, {"a": {}}, [{"a": 1}]]
    sample = tomllib.loads(SAMPLE) | {"audit": {}, "backup": {}, "notify": {"to": [{}]}}
    sample["notify"]["to"][0]["notifier"] = "a.b"
    config = loaded(tmp_path, tomli_w.dumps(sample))
    places = {
        (): config,
        ("sources", "lhd"): config.sources["lhd"],
        ("sites", "tokyo"): config.sites["tokyo"],
        ("sites", "rec"): config.sites["rec"],
        ("links", 0): config.links[0],
        ("notify", "to", 0): config.notify.to[0],
    } | {(name,): getattr(config, name) for name in ("audit", "backup", "notify")}
    for place, model in places.items():
        for (name, field), value in itertools.product(type(model).model_fields.items(), odd):
            settings = copy.deepcopy(sample)
            functools.reduce(operator.getitem, place, settings)[field.alias or name] = value
            try:
                loaded(tmp_path, tomli_w.dumps(settings))
            except UsageError as error:
                assert re.fullmatch(r".*\.toml: [a-z][^ ]*: .+", str(error)), (name, value)
                assert "Input should" not in str(error), (name, value)


def test_a_password_on_a_faulty_line_is_not_repeated(tmp_path):
    with pytest.raises(UsageError, match="line 1, catalog: ") as error:
        loaded(tmp_path, "catalog = postgresql://me:hunter2@db/x")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("key", "value"), [("region", "Asia Pacific"), ("endpoint_url", "http://no_host.invalid")]
)
def test_what_boto3_refuses_names_its_key(key, value):
    keys = {"url": "s3://bucket", "origin": "here", "endpoint_url": "http://127.0.0.1:0"}

    with pytest.raises(UsageError, match=f"^sources.lhd.{key}: "):
        Bucket("lhd", Source(**keys | {key: value}, anonymous=True), None)


@pytest.mark.slow
def test_the_command_line_and_every_dag_file_give_the_same_line(tmp_path):
    path = tmp_path / "shotrelay.toml"
    path.write_text(SAMPLE.replace('"8Gbps"', "8"))
    env = os.environ | {"SHOTRELAY_CONFIG": str(path), "AIRFLOW_HOME": str(tmp_path)}
    dags = CHECKOUT / "dags"
    # The dag-processor stores what this class finds.
    script = (
        "import json, sys; from airflow.dag_processing.dagbag import DagBag;"
        "json.dump(DagBag(sys.argv[1]).import_errors, open(sys.argv[2], 'w'))"
    )

    command = subprocess.run([SHOTRELAY, "sync"], env=env, capture_output=True, text=True)
    subprocess.run([sys.executable, "-c", script, dags, tmp_path / "errors"], env=env, check=True)

    (line,) = command.stderr.splitlines()
    assert (command.returncode, "links[0].rate" in line) == (2, True)
    errors = json.loads((tmp_path / "errors").read_text())
    assert {Path(file).name for file in errors} == {file.name for file in dags.glob("[!_]*.py")}
    for error in errors.values():
        assert error.rstrip().endswith(line.removeprefix("shotrelay:"))


def test_the_template_pulls_nothing_until_its_comments_are_removed(tmp_path):
    template = (files("shotrelay.config") / "template.toml").read_text()
    assert loaded(tmp_path, template).sources["lhd"].replicate_to == []

    config = loaded(tmp_path, re.sub(r"(?m)^# (\[|\w+ = )", r"\1", template))

    assert (config.sources["lhd"].campaigns, config.links[0].name) == ({"1"}, "here>far")


def test_the_reference_documents_every_key():
    reference = "".join(page.read_text() for page in CHECKOUT.glob("docs/*/*.md"))
    for table in fields.Table.__subclasses__():
        for name, field in table.model_fields.items():
            assert f"`{field.alias or name}`" in reference, f"{table.__name__}.{name}"
