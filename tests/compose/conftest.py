import pytest

from tests.compose.checkout import fresh


@pytest.fixture
def checkout():
    with fresh() as made:
        yield made
