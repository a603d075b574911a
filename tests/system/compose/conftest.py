import pytest

from tests.system.compose.checkout import fresh


@pytest.fixture
def checkout():
    with fresh() as made:
        yield made
