import pytest


@pytest.fixture
def save(tmp_path):
    """A function that writes a text or bytes to a file of the given name, and returns its path."""

    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
