import importlib.util

import ml_dtypes  # noqa: F401  # Tests name bfloat16 to NumPy before any program has.
import pytest

from loopwright.backends.lowering.pipeline import OBSERVERS
from loopwright.backends.nests.lower import LISTED, LOWERED
from loopwright.backends.nests.objects import COMPILED
from support.verify_lowered import verify_lowered

OBSERVERS.append(verify_lowered)
if importlib.util.find_spec("onnx") is None:
    collect_ignore = ["models/onnx", "models/test_cli.py", "models/test_quantized.py"]


@pytest.fixture(autouse=True, scope="session")
def private_disk_cache(tmp_path_factory):
    """No test reads or fills the user's cache of machine code."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOPWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def no_recent_nests():
    """A test that changes the compiler must neither meet code from before the change nor leave its own behind."""
    LISTED.clear()
    LOWERED.clear()
    COMPILED.clear()


@pytest.fixture
def private_ray(monkeypatch, tmp_path_factory):
    """Neither the user's cluster nor their token. A process holds on to its first token, so all tests share a home."""
    home = tmp_path_factory.getbasetemp() / "home"
    home.mkdir(exist_ok=True)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("HOME", str(home))
