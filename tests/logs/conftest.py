import pytest

from moesim.interop.logs import read_log


@pytest.fixture
def log_file(tmp_path):
    def write(content, name="train.log"):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(log_file):
    return lambda content: read_log(log_file(content))
