import pytest

from cellwright.training import curve


@pytest.fixture(scope="module", autouse=True)
def no_curves():
    """Drawing takes longer than these runs do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(curve, "draw", lambda *_: b"")
        yield
