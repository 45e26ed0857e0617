import pytest

from kernweave.passes import channels_first


@pytest.fixture(autouse=True)
def layout(monkeypatch):
    """Keeps layers channels last. A lone small one would seldom reach the kernel under test."""
    monkeypatch.setattr(channels_first, "_saving", lambda node, lanes: -1 << 60)
