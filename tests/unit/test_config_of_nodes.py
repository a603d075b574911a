"""Lists in a site's table."""

import pytest

from shotrelay.errors import UsageError
from tests.unit.sample import SAMPLE, loaded

TWO = 'ssh = ["dtn@a.invalid", "dtn@b.invalid"]\n'


def with_nodes(tmp_path, keys, link=""):
    sample = SAMPLE.replace('ssh = "dtn@rec.invalid:2222"\n', keys + "\n")
    if "spool =" in keys:
        sample = sample.replace('spool = "~/spool"\n', "")
    return loaded(tmp_path, sample + link).sites["rec"]


def test_a_key_has_one_value_for_all_nodes_or_one_for_each(tmp_path):
    site = with_nodes(tmp_path, TWO + 'spool = ["/a/", "/b"]\nport = 7440\nidentity_file = "id"')

    assert {
        name: (n.spool, n.port, n.store, n.identity_file) for name, n in site.nodes.items()
    } == {
        "dtn@a.invalid": ("/a", 7440, "/archive", f"{tmp_path}/id"),
        "dtn@b.invalid": ("/b", 7440, "/archive", f"{tmp_path}/id"),
    }


def test_a_list_of_one_is_a_site_with_one_node(tmp_path):
    assert with_nodes(tmp_path, 'ssh = ["a.invalid"]') == with_nodes(tmp_path, 'ssh = "a.invalid"')


@pytest.mark.parametrize(
    "keys",
    [
        'ssh_conn_id = ["a", "b"]',
        TWO + 'address = "192.0.2.7"\nport = [7440, 7441]\nbind = "0.0.0.0"',
        TWO + 'address = ["192.0.2.7", "192.0.2.8"]\nspool_size = ["1TB", "2TB"]',
    ],
)
def test_other_ways_to_name_two_nodes(tmp_path, keys):
    assert len(with_nodes(tmp_path, keys).nodes) == 2


@pytest.mark.parametrize(
    ("keys", "line"),
    [
        ("ssh = []", "sites.rec.ssh: the list is empty"),
        ('ssh = "a.invalid, b.invalid"', "sites.rec.ssh: write several nodes as a list"),
        ('ssh = ["a.invalid", "a b"]', "sites.rec.ssh[1]: write it like"),
        ('ssh = ["a.invalid", 7]', "sites.rec.ssh[1]: write one value"),
        ('ssh = ["a.invalid", "a.invalid"]', "sites.rec.ssh: a.invalid is listed twice"),
        (TWO + 'ssh_conn_id = ["a", "b"]', "sites.rec.ssh_conn_id: ssh is set too"),
        (TWO + "port = [1, 2, 3]", "port: write one value, or one for each node in ssh: it has 3"),
        (TWO + "port = [1, 0]", "sites.rec.port[1]: write 1 or more"),
        (TWO + 'address = "192.0.2.7"', "sites.rec.address: two nodes can't share"),
        (TWO + 'bind = "192.0.2.7"', "sites.rec.bind: list an address for each node"),
        (TWO + 'spool = ["/a", "b"]', "sites.rec.spool: a path on another machine"),
        (TWO + 'spool = ["/a", "/archive"]', "is inside"),
        (TWO + 'spool_size = ["1TB", "1kB"]', "sites.rec.spool_size: it is too small"),
        (TWO + 'tools_dir = ["/a", "/b"]', "sites.rec.tools_dir: write one value"),
        (TWO + "prot = 1", "sites.rec.prot: unknown key"),
    ],
)
def test_what_cannot_work_gets_one_line(tmp_path, keys, line):
    with pytest.raises(UsageError) as refusal:
        with_nodes(tmp_path, keys)

    assert line in str(refusal.value)


def test_paths_need_one_node_at_each_end(tmp_path):
    paths = 'paths = [{ from = "10.0.1.1", to = "10.0.1.2", rate = "4Gbps" }]'

    with pytest.raises(UsageError, match=r"links\[0\].paths: they name the addresses of one node"):
        with_nodes(tmp_path, TWO, paths)
