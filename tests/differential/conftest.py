import pytest


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Returns a temporary directory for the input files, which each Hypothesis example overwrites."""
    return tmp_path_factory.mktemp("streams")
