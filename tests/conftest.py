import pytest


@pytest.fixture(autouse=True, scope="session")
def private_disk_cache(tmp_path_factory):
    """No test reads or fills the user's cache of machine code."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOPWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
