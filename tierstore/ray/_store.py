"""A saved store, served by Ray actors."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tierstore._engine.protocol import Policy
from tierstore._shards.front import Front, for_shard
from tierstore._store.tier import Tier
from tierstore.ray._actors import Actors, check_actor_options
from tierstore.ray._cluster import connect
from tierstore.traces import Trace


class ShardedStore(Front):
    """The lookups and stats of a `Store`, over Ray actors that each hold a part of the rows.

    Each shard pools its own rows, and only partial results come back. They equal a single store's
    within float32 rounding. A shard that dies is started and loaded again; meanwhile a call waits
    or raises `ShardUnavailableError`, and never returns a partial sum. Threads may share a store.

    Keyed tables are partitioned by hash, unless tables are kept whole. Upserts and deletes are kept
    in a temporary file until the next `reload`, so that a restarted shard has them too.

    Parameters
    ----------
    path
        A file from `Store.save`. Every node must see it at this path, for as long as the store is
        open.
    tiers, policy
        As for `Store`, for each shard; or functions that give them for a shard's number. A
        capacity in percent is of the shard's rows.
    shards
        The number of actors.
    partitioning
        ``"table"`` keeps tables whole, ``"modulo"`` gives row ``r`` to shard ``r % shards``, and
        ``"balanced"`` evens out the traffic of `profile`. Default: ``"balanced"`` with a profile,
        and ``"modulo"`` without.
    profile
        A trace of these tables, or its path; for instance one from `Store.record`.
    capacity
        The most row bytes in a shard: one size for all, or a list. Default: no limit.
    address
        The cluster to join, unless the process is connected already. With None, Ray looks at
        ``RAY_ADDRESS``, then for a cluster on this machine, and otherwise starts one.
    actor_options
        Ray's options for each actor, such as ``{"num_cpus": 4}``, or a function that gives them
        for a shard's number. By default actors reserve nothing and are spread over the nodes.
    timeout_seconds
        How long a call waits for its shards, restarts included; None waits for ever. Opening and
        reloading have no limit.
    **options
        The keyword options of `Store`, for each shard. ``threads`` defaults to 1.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tiers: Sequence[Tier] | Callable[[int], Sequence[Tier]] | None = None,
        policy: str | Policy | Callable[[int], str | Policy] = "cxl-aware",
        *,
        shards: int,
        partitioning: str | None = None,
        profile: Trace | str | os.PathLike[str] | None = None,
        capacity: int | str | Sequence[int | str | None] | None = None,
        address: str | None = None,
        actor_options: Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None = None,
        timeout_seconds: float | None = 120.0,
        **options: Any,
    ) -> None:
        def start(count: int) -> Actors:
            each = [check_actor_options(for_shard(actor_options, shard)) for shard in range(count)]
            return Actors(connect(address), each)

        super().__init__(
            start,
            path,
            tiers,
            policy,
            shards=shards,
            partitioning=partitioning,
            profile=profile,
            capacity=capacity,
            timeout_seconds=timeout_seconds,
            **options,
        )
