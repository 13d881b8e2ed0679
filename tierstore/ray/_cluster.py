"""All that touches Ray, which is optional: the connection, the shards' actors and the executor."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from tierstore._base.checks import check_int
from tierstore._base.errors import (
    InvalidTypeError,
    InvalidValueError,
    MissingExtraError,
    StoreClosedError,
    TierStoreError,
)
from tierstore.ray._shard import Shard
from tierstore.ray._shares import Window

_T = TypeVar("_T")
Arguments = Mapping[int, tuple[Any, ...]]
"""For each of some shards, the arguments of a call."""

_CONNECTING = threading.Lock()

# No CPU is reserved, or a small cluster would leave some shards waiting for ever.
_DEFAULT_OPTIONS = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
_NO_PLACE = {"runtime_env"}  # any other option leaves the choice of a node to Ray
_OUR_OPTIONS = ("max_restarts", "max_task_retries", "lifetime", "name", "max_concurrency")


class ShardUnavailableError(TierStoreError, ConnectionError):
    """The cluster cannot be reached, or a shard gave no answer in time."""


class NoAnswer(NamedTuple):
    """Stands for the answer to a call that may have run, may yet run, or may never run."""

    failure: Exception | None
    """None if the shard was only silent."""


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


class Actors:
    """One actor for each `Shard`. One that dies is replaced by an empty one.

    That is done here, since Ray's ``max_restarts`` gives up on an actor that ``ray.kill`` stopped.
    """

    def __init__(self, address: str | None, options: Sequence[object]) -> None:
        self._address, self._options = address, list(map(_check_actor_options, options))
        self._lock, self._closed = threading.Lock(), False
        self.restarts = [0] * len(options)
        self._handles: list[Any] = []
        self._nodes: dict[int, str] = {}

    def start(self) -> None:
        """Connect, and start the actors."""
        self._ray = connect(self._address)
        self._class = self._ray.remote(Shard)
        for shard in range(len(self._options)):
            self._handles.append(self._start(shard))

    def call(self, method: str, arguments: Arguments, seconds: float | None) -> dict[int, Any]:
        """Call a method of some shards, once and all at once. Return each answer, or `NoAnswer`."""
        handles = self._handles_of(arguments)
        calls = {s: getattr(handle, method).remote(*arguments[s]) for s, handle in handles.items()}
        return self._collect(calls, handles, seconds)

    def scatter(
        self, generation: int, windows: Mapping[int, Window], seconds: float | None
    ) -> bool:
        """Have some shards read a window each, and all accept their pieces. Return whether all did.

        The pieces go from actor to actor, through Ray's object store.
        """
        handles, parts = self._handles_of(windows), len(self._handles)
        outputs = {
            s: handle.scatter.options(num_returns=parts + 1).remote(generation, windows[s], parts)
            for s, handle in handles.items()
        }
        # Awaited first, or a reader's death would look like that of every shard that it sends to.
        ends = {s: output[-1] for s, output in outputs.items()}
        if any(self._collect(ends, handles, seconds).values()):
            return False
        pieces = {
            s: (generation, *(output[s] for output in outputs.values())) for s in range(parts)
        }
        return not any(self.call("accept", pieces, seconds).values())

    def close(self) -> None:
        """End every actor, which frees its memory."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        for handle in self._handles:
            self._kill(handle)

    def _handles_of(self, shards: Iterable[int]) -> dict[int, Any]:
        if self._closed:
            raise StoreClosedError("the store is closed")
        check_connected(self._ray)
        return {shard: self._handles[shard] for shard in shards}

    def _collect(
        self, calls: Mapping[int, Any], handles: Mapping[int, Any], seconds: float | None
    ) -> dict[int, Any]:
        deadline = None if seconds is None else time.monotonic() + seconds
        answers: dict[int, Any] = {}
        errors = self._ray.exceptions
        gone = errors.ActorDiedError, errors.ActorUnschedulableError, errors.OutOfMemoryError
        for shard, pending in calls.items():
            try:
                left = deadline and max(deadline - time.monotonic(), 0)
                answers[shard] = self._ray.get(pending, timeout=left)
            except errors.RayTaskError as error:
                error.cause.add_note(f"raised in shard {shard}")
                raise error.cause from error
            except (errors.GetTimeoutError, errors.ActorUnavailableError):
                answers[shard] = NoAnswer(None)  # Ray is slow to decide that a silent node is dead
            except errors.RayError as error:
                answers[shard] = NoAnswer(error)
                if isinstance(error, gone):
                    self._replace(shard, handles[shard])
        return answers

    def _start(self, shard: int) -> Any:
        options = dict(self._options[shard])
        if all(options[name] == _DEFAULT_OPTIONS.get(name) for name in options.keys() - _NO_PLACE):
            options["scheduling_strategy"] = self._emptiest_node(shard)
        try:
            return self._class.options(**options).remote()
        except (TypeError, ValueError) as error:
            raise InvalidValueError(f"Ray refused to start shard {shard}: {error}") from error

    def _emptiest_node(self, shard: int) -> Any:
        """Choose a node: for an actor that reserves nothing, Ray heeds only a hard affinity."""
        alive = [node for node in self._ray.nodes() if node["Alive"]]
        workers = [node for node in alive if node["Resources"].get("CPU")] or alive
        held = Counter(node for other, node in self._nodes.items() if other != shard)
        self._nodes[shard] = min((node["NodeID"] for node in workers), key=held.__getitem__)
        strategies = self._ray.util.scheduling_strategies
        return strategies.NodeAffinitySchedulingStrategy(self._nodes[shard], soft=False)

    def _replace(self, shard: int, dead: Any) -> None:
        check_connected(self._ray)
        with self._lock:
            if not self._closed and self._handles[shard] is dead:  # else another caller was first
                self._kill(dead)
                self._handles[shard] = self._start(shard)
                self.restarts[shard] += 1

    def _kill(self, handle: Any) -> None:
        # Once disconnected, any call to Ray would start a new cluster.
        if self._ray.is_initialized():
            with contextlib.suppress(self._ray.exceptions.RayError, ValueError):
                self._ray.kill(handle)


class RayExecutor(Executor):
    """Run calls on a Ray cluster, one CPU each; for instance the replays of `tierstore.plan`.

    Functions and arguments are pickled, and a path must mean the same file on every node. A call
    whose worker dies is run again. A call that raises gives its future the same exception.

    Parameters
    ----------
    address
        The cluster to join, unless the process is connected already. With None, Ray looks at
        ``RAY_ADDRESS``, then for a cluster on this machine, and otherwise starts one.
    max_workers
        The most calls in flight. By default, the cluster's CPUs.
    """

    def __init__(self, *, address: str | None = None, max_workers: int | None = None) -> None:
        if max_workers is not None:
            max_workers = check_int("max_workers", max_workers, 1)
        self._ray = connect(address)
        self._task = self._ray.remote(_call)
        cpus = max(int(self._ray.cluster_resources().get("CPU", 1)), 1)
        # A thread waits for each task, so cancelling and shutting down work as they do locally.
        self._waiters = ThreadPoolExecutor(max_workers or cpus, "tierstore-ray")

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        """Schedule ``fn(*args, **kwargs)``, and return its future."""
        return self._waiters.submit(self._run, fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. The connection to the cluster stays open."""
        self._waiters.shutdown(wait, cancel_futures=cancel_futures)

    def _run(self, fn: Callable[..., _T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _T:
        check_connected(self._ray)
        try:
            return self._ray.get(self._task.remote(fn, args, kwargs))
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from error


def _call(fn: Callable[..., _T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _T:
    return fn(*args, **kwargs)


def _check_actor_options(options: object) -> dict[str, Any]:
    """Return the user's options for an actor, on top of the defaults."""
    options = {} if options is None else options
    if not isinstance(options, Mapping):
        raise InvalidTypeError(f"actor_options must be a mapping, not {options!r}")
    if taken := [name for name in _OUR_OPTIONS if name in options]:
        raise InvalidValueError(f"actor_options cannot set {taken[0]}: the store manages it")
    return _DEFAULT_OPTIONS | dict(options)
