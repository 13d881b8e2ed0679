"""Tables and searches spread over a Ray cluster. Needs ``pip install 'tierstore[ray]'``."""

from tierstore._shards.fleet import ShardUnavailableError
from tierstore.ray._executor import RayExecutor
from tierstore.ray._store import ShardedStore

__all__ = ["RayExecutor", "ShardUnavailableError", "ShardedStore"]
