"""Connect to a scheduler that the user started."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask.config
from dask.utils import parse_timedelta
from distributed import Client, Security

from mtdist.execution.connection import Connection
from mtdist.execution.errors import ClusterError

MIN_CONNECT_SECONDS = 5.0  # a live scheduler must be reached even with `wait=0`
_PROTOCOLS = ("", "tcp", "tls", "ws", "wss", "ucx")


@contextmanager
def connect_to_scheduler(
    address: str | None, scheduler_file: str | Path | None, wait: float
) -> Iterator[Connection]:
    """Connect to `address`, the address in `scheduler_file`, or Dask's ``scheduler-address``.

    TLS credentials come from Dask's configuration.
    """
    if scheduler_file:
        address = _read_scheduler_address(Path(scheduler_file), wait)
    address = address or dask.config.get("scheduler-address")
    max_timeout = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    timeout = min(max(wait, MIN_CONNECT_SECONDS), max_timeout)
    with ExitStack() as stack:
        # Dask would log tracebacks about a lost scheduler before mtdist's own message.
        for handler in logging.getLogger("distributed").handlers:
            stack.callback(handler.setLevel, handler.level)
            handler.setLevel(logging.CRITICAL)
        try:
            _validate_address(address)
            client = stack.enter_context(Client(address, timeout=timeout, set_as_default=False))
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ClusterError(f"cannot reach the scheduler at {address}: {error}") from error
        yield Connection(client, wait)


def _read_scheduler_address(path: Path, wait: float) -> str:
    deadline = time.monotonic() + wait
    while True:
        try:
            return json.loads(path.read_text())["address"]
        except FileNotFoundError:
            cause = "no scheduler wrote it"
        except (ValueError, KeyError, TypeError):  # it may be partly written
            cause = "no scheduler wrote its address to it"
        except OSError as error:
            raise ClusterError(f"{path}: {error.strerror}") from error
        if time.monotonic() > deadline:
            raise ClusterError(f"{path}: {cause} within {wait:g} s")
        time.sleep(0.1)


def _validate_address(address: str) -> None:
    """Reject what would leave a `Client` half open, to print a traceback when Python exits."""
    protocol, _, location = address.rpartition("://")
    if protocol not in _PROTOCOLS or not location.rpartition(":")[2].isdigit():
        raise ValueError("expected an address of the form [tls://]HOST:PORT")
    security = Security()
    is_encrypted = protocol in ("tls", "wss")
    if is_encrypted and security.get_connection_args("client")["ssl_context"] is None:
        raise ValueError("Dask's configuration names no TLS certificate. See deploy/tls/README.md")
    if security.require_encryption and not is_encrypted:
        raise ValueError("Dask's configuration requires encryption, so expected a tls:// address")
