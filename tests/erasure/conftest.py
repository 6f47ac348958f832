import pytest

from tests.erasure.shop import Shop


@pytest.fixture
def shop(clickhouse, tmp_path):
    made = Shop(clickhouse, tmp_path)
    yield made
    made.drop_databases()
