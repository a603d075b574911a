import contextlib
import functools

import pytest

from tests.support import nodes


@pytest.fixture
def spread(world):
    with contextlib.ExitStack() as undo:
        yield functools.partial(nodes.spread, world, undo)
