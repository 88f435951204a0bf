import json

import pytest


@pytest.fixture
def write(tmp_path):
    """write(text or JSON data, name) -> the path of a new file that holds exactly that."""

    def make(content, name="taxa.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return path

    return make
