"""Tables and searches spread over a Ray cluster. Needs ``pip install 'tierstore[ray]'``."""

from tierstore.ray._cluster import RayExecutor, ShardUnavailableError
from tierstore.ray._store import ShardedStore

__all__ = ["RayExecutor", "ShardUnavailableError", "ShardedStore"]
