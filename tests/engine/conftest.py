import contextlib

import pytest

from tests.engine.ends import End, Link
from tests.engine.proxy import Proxy


@pytest.fixture
def undo():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def new_end(agent_binary, tmp_path, undo):
    def start(name, bind=None, **options):
        end = End(agent_binary, tmp_path / name, bind, **options)
        undo.callback(end.close)
        return end

    return start


@pytest.fixture
def link(new_end):
    return Link(new_end("a"), new_end("b", ["127.0.0.1"]))


@pytest.fixture
def new_proxy(undo):
    return lambda *args, **options: undo.enter_context(contextlib.closing(Proxy(*args, **options)))
