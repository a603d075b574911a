"""On the benchmarks' emulated links, which this also keeps working."""

import pytest

from bench import engines
from bench.link import Network, Shape
from tests.engine.ends import MB, Link, path, wait_until
from tests.support.needs import need_program, need_root

pytestmark = pytest.mark.slow


@pytest.fixture
def namespaces():
    need_root()
    need_program("ip", "iproute2")
    need_program("sysctl", "procps")
    need_program("rustc")


@pytest.fixture
def far_apart(namespaces, undo, new_end):
    def connect(*shapes, **settings):
        network = undo.enter_context(Network())
        near, far = network.site("near"), network.site("far")
        wires = [network.link(near, far, shape) for shape in shapes]
        sender = new_end("a", wrapper=near.argv())
        receiver = new_end("b", [wire.far_address for wire in wires], wrapper=far.argv())
        paths = [path(receiver.port, wire.far_address, local=wire.near_address) for wire in wires]
        return Link(sender, receiver, paths=paths, **settings), wires

    return connect


def test_a_long_lossy_path_gets_a_large_pool_and_survives_the_cut_of_another(far_apart):
    link, wires = far_apart(Shape(200, 1e9, loss=0.001, mtu=1500), Shape(20, 1e9), rate_bps=2e8)
    data = link.put(60 * MB)
    calls = link.start()
    wait_until(link.receiver.journalled_chunks)
    wires[1].cut()
    result = link.finish(calls)
    assert link.receiver.image().read_bytes() == data
    assert result["rtt_ms"] >= 200
    assert result["connections"] >= 14


def test_the_benchmarks_can_drive_two_engines(namespaces, tmp_path):
    with engines.far_apart(tmp_path, tmp_path, Shape(20, 1e9)) as pair:
        outcome = pair.move(2e8, [3 * MB, 2 * MB])
    assert outcome.bytes == 5 * MB
    assert max(outcome.rates_bps(1)) > 0
