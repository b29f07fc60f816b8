"""Connecting to a Ray cluster, or starting a private one."""

from __future__ import annotations

import contextlib
import importlib
import os
import secrets
import site
import socket
import sys
import tempfile
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from loopwright.backends.targets.host import thread_count
from loopwright.ir.errors import brief
from loopwright.tuning.errors import TuningError

_PROBE_SECONDS = 3.0
#: What an HTTP/2 client says first, with empty settings. Ray's gRPC server answers with a frame of its own settings.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_QUIET = {"logging_level": "ERROR", "log_to_driver": False}


@contextlib.contextmanager
def connect(address: str | None) -> Iterator[Any]:
    """The `ray` module, connected. A connection that the caller has made is used, and left open.

    With no address, `RAY_ADDRESS` gives it. If that is not set either, or for "local", a private instance is started.
    """
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    is_open = "ray" in sys.modules and _import_ray().is_initialized()
    if address not in ("local", "auto") and not is_open:
        _check_reachable(address)
    with _environment({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if address == "local" else {}):
        ray = _import_ray()
    if ray.is_initialized():
        yield ray
        return
    with contextlib.ExitStack() as resources:
        home = resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        resources.callback(ray.shutdown)
        try:
            if address == "local":
                _start_private_instance(ray, Path(home))
            else:
                ray.init(address, **_QUIET)
        except (ConnectionError, ImportError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise TuningError(f"cannot use the Ray cluster at {address}: {error}") from None
        yield ray


def _import_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError:
        raise TuningError('the Ray runner needs Ray: pip install "loopwright[ray]"') from None


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise TuningError(
            f'the address of a Ray cluster is HOST:PORT, ray://HOST:PORT, "auto" or "local", not {brief(address)}'
        )
    try:
        with socket.create_connection((host, port), _PROBE_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                connection.sendall(_GREETING)
                if connection.recv(4, socket.MSG_WAITALL)[3:] != b"\4":
                    raise TuningError(f"the Ray cluster at {address} is unreachable: what answers there is not Ray")
    except (OSError, UnicodeError) as error:
        raise TuningError(f"the Ray cluster at {address} is unreachable: {error}") from None


def _start_private_instance(ray: Any, home: Path) -> None:
    """An instance on the loopback interface, with no dashboard and no usage statistics.

    Even with statistics off, Ray asks the clouds' metadata services where it runs, unless it finds a cluster file in
    its home folder. So its processes get a home of their own, with an empty one.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = {
        "HOME": str(home),
        "LOOPWRIGHT_NUM_THREADS": str(thread_count()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        with contextlib.suppress(OSError, RuntimeError):
            variables["RAY_AUTH_TOKEN_PATH"] = str(_usual_token_file())
    with _environment(variables):
        ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=2**28, **_QUIET)


def _usual_token_file() -> Path:
    """Where Ray keeps its access token, made if need be, as `ray.init` would.

    A process holds on to its first token, so one that vanished with a temporary home would break every later instance.
    """
    path = Path.home() / ".ray" / "auth_token"
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with contextlib.suppress(FileExistsError), open(os.open(path, _NEW_FILE, 0o600), "w") as file:
        file.write(secrets.token_hex(32))
    return path


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    saved = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(saved)
