"""``tierstore share``: the owner of a shared store, as a process of its own."""

import contextlib
import logging
import os
import queue
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import typer

from tierstore._base.errors import InvalidValueError, TierStoreError
from tierstore._base.sizes import format_size
from tierstore._cli.output import option, plain, print_text
from tierstore._store.prometheus import PrometheusCollector
from tierstore._store.store import Store
from tierstore._store.tier import parse_tiers, place_spellings

logger = logging.getLogger("tierstore")
_LOOPBACK = "127.0.0.1"
# Python runs handlers on the main thread, which a signal taken by another thread does not wake.
_WAKE_SECONDS = 0.5


@dataclass(kw_only=True)
class ShareCommand:
    """Own a saved store, for this user's other processes to attach to.

    It prints one line when the store can be attached. SIGHUP loads SAVE again; if that fails, the
    old model goes on serving. SIGTERM or SIGINT ends it, and attached processes keep their rows.
    """

    save: Path = typer.Argument(metavar="SAVE", help="A save of a store or a model.")
    name: str | None = option("--name NAME", "What workers give to attach. Required.")
    tiers: list[str] | None = option(
        "--tier NAME=WHAT",
        "A capacity (dram=10%), a place (cxl=node:2), or both (cxl=64GiB,node:2). A place is "
        f"{place_spellings()}; mapped and direct read SAVE itself. Repeat it, fastest first. "
        "Default: the tiers that a store would discover.",
    )
    policy: str = option("--policy POLICY", "A name, module:Class or file.py:Class.", "cxl-aware")
    stream: bool = option(
        "--stream",
        "Reload in place, where memory cannot hold two models. A call may then see rows of both.",
        False,
    )
    discard_changes: bool = option(
        "--discard-changes",
        "Take the name even if its workers hold updates that were never saved.",
        False,
    )
    metrics_port: int | None = option(
        "--metrics-port PORT",
        f"Serve Prometheus metrics on {_LOOPBACK}. With 0, on any free port.",
        min=0,
        max=65535,
    )

    def __call__(self) -> None:
        if (name := self.name) is None:  # Typer 0.16 lets a required option pass in newer Click
            raise InvalidValueError("give the name that workers attach to, with --name NAME")
        tiers = parse_tiers(self.tiers) or None
        with contextlib.ExitStack() as stack:
            signals = _Signals(stack)
            stack.enter_context(_logging_to_standard_error())
            # Before the load, so that a port that is taken is found at once.
            metrics = None if self.metrics_port is None else _Metrics(self.metrics_port, stack)
            with contextlib.suppress(_Stopped), signals.stoppable():
                store = Store.open(
                    self.save, tiers, self.policy, share=name, discard_changes=self.discard_changes
                )
                stack.enter_context(store)
                ready = f"ready: process {os.getpid()} shares {_contents(store)} as {name!r}"
                if metrics is not None:
                    metrics.export(store)
                    ready += f", with metrics at {metrics.address}"
                print_text(ready)
                while signals.wait_for_hangup():
                    succeeded = _reload(store, self.save, atomic=not self.stream)
                    if metrics is not None:
                        metrics.count_reload(succeeded)


class _Stopped(BaseException):
    """SIGTERM or SIGINT has come."""


class _Signals:
    """Takes the three signals until `stack` ends."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._hangups: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe in a handler
        self._is_stopping = self._may_raise = False
        for number in signal.SIGHUP, signal.SIGTERM, signal.SIGINT:
            stack.callback(signal.signal, number, signal.signal(number, self._handle))

    @contextlib.contextmanager
    def stoppable(self) -> Iterator[None]:
        """Have the first request to stop raise `_Stopped`, so that it cuts a long load short."""
        self._may_raise = True
        try:
            if self._is_stopping:
                raise _Stopped
            yield
        finally:
            self._may_raise = False

    def wait_for_hangup(self) -> bool:
        """Return True once there has been a SIGHUP since the last call, or False to stop.

        That is for a `_Stopped` that was lost, as one raised within a finaliser is.
        """
        while not self._is_stopping:
            with contextlib.suppress(queue.Empty):
                self._hangups.get(timeout=_WAKE_SECONDS)
                while not self._hangups.empty():
                    self._hangups.get()
                return True
        return False

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGHUP:
            self._hangups.put(None)
            return
        self._is_stopping = True
        if self._may_raise:
            self._may_raise = False
            raise _Stopped


class _Metrics:
    """Serves the store's metrics, and how its reloads went, until `stack` ends."""

    def __init__(self, port: int, stack: contextlib.ExitStack) -> None:
        PrometheusCollector({})  # says what to install
        import prometheus_client

        self._registry = prometheus_client.CollectorRegistry()
        self._reloads = prometheus_client.Counter(
            "tierstore_reloads", "Reloads that SIGHUP began.", ["result"], registry=self._registry
        )
        for result in "succeeded", "failed":
            self._reloads.labels(result)
        try:
            server, _ = prometheus_client.start_http_server(port, _LOOPBACK, self._registry)
        except OSError as error:
            raise InvalidValueError(
                f"cannot serve metrics on {_LOOPBACK}:{port}: {error.strerror}"
            ) from error
        stack.callback(server.server_close)
        stack.callback(server.shutdown)
        self.address = f"http://{_LOOPBACK}:{server.server_port}/metrics"

    def export(self, store: Store) -> None:
        self._registry.register(PrometheusCollector(store))  # type: ignore[arg-type]

    def count_reload(self, succeeded: bool) -> None:
        self._reloads.labels("succeeded" if succeeded else "failed").inc()


def _reload(store: Store, save: Path, *, atomic: bool) -> bool:
    started = time.monotonic()
    try:
        store.reload(save, atomic=atomic)
    except Exception as error:
        is_bug = not isinstance(error, TierStoreError | OSError | MemoryError)
        logger.error("reload failed, and serving goes on: %s", plain(error), exc_info=is_bug)
        return False
    logger.info("reloaded %s in %.1f s", _contents(store), time.monotonic() - started)
    return True


def _contents(store: Store) -> str:
    count, stats = len(store.tables), store.stats()
    tables = f"{count} table{'s' * (count > 1)} ({format_size(stats.resident_bytes)})"
    return f"{tables} of version {stats.version}" if stats.version else tables


@contextlib.contextmanager
def _logging_to_standard_error() -> Iterator[None]:
    """Unlike a print, a log line to a closed pipe or terminal does not end the owner."""
    handler, level = logging.StreamHandler(), logger.level
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
