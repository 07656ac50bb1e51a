import pytest

from tests.helpers import small


@pytest.fixture(scope="package")
def run(tmp_path_factory):
    """Its folder's name is markup to a browser and to matplotlib."""
    return small(out=tmp_path_factory.mktemp("runs") / "<script>$x^$ & co")
