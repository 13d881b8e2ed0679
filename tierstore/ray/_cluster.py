"""Reaching Ray, which is an optional dependency."""

import logging
import threading
from typing import Any

from tierstore._base.errors import InvalidTypeError, MissingExtraError
from tierstore._shards.fleet import ShardUnavailableError

_CONNECTING = threading.Lock()


def check_connected(ray: Any) -> None:
    """Raise once Ray is shut down, when any call to it would start a new cluster."""
    if not ray.is_initialized():
        raise ShardUnavailableError("Ray was shut down in this process")


def connect(address: str | None) -> Any:
    """Return the ``ray`` module, connected to a cluster.

    A connection that the process already has is used as it is. One made here lasts until the
    process ends, because other code may have come to rely on it.
    """
    if address is not None and not isinstance(address, str):
        raise InvalidTypeError(f"address must be a string or None, not {address!r}")
    try:
        import ray
    except ImportError as error:
        raise MissingExtraError("this needs Ray: pip install 'tierstore[ray]'") from error
    with _CONNECTING:
        if not ray.is_initialized():
            try:
                # Workers' output would land on standard output, among the caller's results.
                ray.init(
                    address,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.WARNING,
                )
            except (ConnectionError, ValueError) as error:
                raise ShardUnavailableError(f"cannot reach a Ray cluster: {error}") from error
    return ray
