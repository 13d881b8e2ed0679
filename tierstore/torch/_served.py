"""`attach`: a worker's model, which follows a shared store from one whole version to the next."""

import atexit
import contextlib
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tierstore._base.errors import InvalidTypeError, StoreClosedError, TierStoreError
from tierstore._store import internal
from tierstore._store.commands import CommandThread
from tierstore._store.reader.follower import NoOwnerError
from tierstore._store.segment.names import SharedName
from tierstore._store.store import Store
from tierstore.torch._tensors import intend, intended_device
from tierstore.torch._tier import load_from

logger = logging.getLogger("tierstore")
_WATCH_SECONDS, _RETRY_SECONDS = 0.05, 5
_LARGE_ELEMENTS = 1 << 24
_FACTORIES = frozenset({torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn})
_MOVES = frozenset({Tensor.to, Tensor.cpu, Tensor.cuda})
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_LOADING = threading.RLock()
"""A fork waits for it, so that no child begins with half a model, or with torch's locks held."""
_open_models: "weakref.WeakSet[ServedModel]" = weakref.WeakSet()


def attach(
    build: Callable[[], nn.Module], name: str, *, timeout_seconds: float = 0, **options: Any
) -> "ServedModel":
    """Serve the whole model that another process shares under a name, through every rollout.

    Parameters
    ----------
    build
        Returns a new model, whose tables are not allocated. It is called for each version, after
        the first on a thread of its own.
    name
        That of ``tierstore share``, which has opened a file from `save`.
    timeout_seconds
        How long to wait for the name to have a store.
    options
        As for `Store.attach`.

    Raises
    ------
    TierStoreError
        If the name has no store, or its model does not fit what `build` returns.
    """
    if isinstance(build, nn.Module) or not callable(build):
        raise InvalidTypeError(
            f"build must be a function that returns a new model, not a {type(build).__name__}"
        )
    return ServedModel(build, SharedName(name, "name"), timeout_seconds, options)


@dataclass(frozen=True)
class _Version:
    """Each running call refers to this, so a weak reference tells when the last has ended."""

    model: nn.Module
    store: Store
    label: str | None


class ServedModel:
    """Is called as the model is, from any thread. Each call sees one whole version, in eval mode.

    A thread loads each new version beside the old, so that no call waits for it.
    """

    def __init__(
        self,
        build: Callable[[], nn.Module],
        name: SharedName,
        timeout_seconds: float,
        options: Mapping[str, Any],
    ) -> None:
        self._build, self._name, self._options = build, name, options
        self.errors = 0
        """How many times a new version could not be loaded. The log says why."""
        self._current: _Version | None = None
        self._inherited: _Version | None = None
        """In a forked child, the parent's version, until it is attached again."""
        self._retired: list[tuple[weakref.ref[_Version], _Version]] = []
        self._retry_at, self._is_closed = 0.0, False
        self._watcher = CommandThread("rollouts")
        self._load(timeout_seconds)
        _open_models.add(self)
        self._start_watching()

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        version = self._current or self._resume()
        try:
            return version.model(*arguments, **options)
        finally:
            del version  # or a traceback would keep its memory

    @property
    def version(self) -> str | None:
        """What `save` returned for the model that a call would get now."""
        return (self._current or self._resume()).label

    @contextlib.contextmanager
    def pinned(self) -> Iterator[tuple[nn.Module, str | None]]:
        """Yield the model and its version, which last for the block: for several calls on one."""
        version = self._current or self._resume()
        try:
            yield version.model, version.label
        finally:
            del version

    def close(self) -> None:
        """Stop following, and let go of the store. Calls that are running may raise."""
        self._watcher.stop()
        with _LOADING:
            self._is_closed = True
            self._switch(None)
            self._free_retired(even_if_in_use=True)
        _open_models.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._watcher.stop()

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else f"at version {self.version}"
        return f"<ServedModel of {self._name.name!r}, {state}>"

    def _load(self, timeout_seconds: float = 0) -> None:
        store = internal.attach_pinned(self._name.name, timeout_seconds, self._options)
        try:
            if self._current is not None:
                later = internal.reader_of(store).manifest
                internal.reader_of(self._current.store).check_successor(later)
            self._tried = internal.segment_of(store).inode
            with torch.inference_mode(False), torch.no_grad(), _TablesOnMeta(store):
                model = self._build()
            if not isinstance(model, nn.Module):
                raise InvalidTypeError(f"build must return a torch.nn.Module, not {model!r}")
            _wait_for_gpus(model.eval().requires_grad_(False))  # the load is on another stream
            # Not on this thread: once it has used torch's thread pool, its forked children hang.
            label = self._watcher.call(lambda: load_from(store, model))
        except BaseException:
            store.close()
            raise
        self._switch(_Version(model, store, label))

    def _switch(self, version: _Version | None) -> None:
        earlier, self._current, self._inherited = self._current or self._inherited, version, None
        if earlier is not None:
            self._retired.append((weakref.ref(earlier), replace(earlier)))

    def _free_retired(self, *, even_if_in_use: bool = False) -> None:
        for entry in [each for each in self._retired if even_if_in_use or each[0]() is None]:
            self._retired.remove(entry)
            entry[1].store.close()
            _wait_for_gpus(entry[1].model)  # other streams may still be reading its memory

    def _resume(self) -> _Version:
        """In a forked child: go on with the parent's version or, if that has gone, the newest."""
        with _LOADING:
            if self._inherited is not None:
                with contextlib.suppress(TierStoreError):
                    internal.segment_of(self._inherited.store)  # attaches
                    self._current, self._inherited = self._inherited, None
        if self._current is None and not self._is_closed:
            self._watcher.call(self._load_newest)
        if (version := self._current) is None:
            raise StoreClosedError("the served model is closed")
        return version

    def _load_newest(self) -> None:
        with _LOADING:
            if self._current is None and not self._is_closed:
                self._load()

    def _start_watching(self) -> None:
        reference = weakref.ref(self)
        self._watcher.repeat(lambda: s._watch() if (s := reference()) else 1, 0)

    def _watch(self) -> float:
        with _LOADING:
            self._free_retired()
            if self._is_closed or time.monotonic() < self._retry_at:
                return _WATCH_SECONDS
            tried = self._tried
            try:
                self._resume()
                if self._name.inode() not in (None, self._tried):
                    self._load()
                    logger.info("process %d serves version %s", os.getpid(), self.version)
            except NoOwnerError:
                pass
            except Exception as error:
                self.errors += 1
                message = "the new model of %r is not served, and calls go on with the last: %s"
                is_bug = not isinstance(error, TierStoreError)
                logger.error(message, self._name.name, str(error), exc_info=is_bug)
                if self._tried == tried:  # it could not attach, which may pass
                    self._retry_at = time.monotonic() + _RETRY_SECONDS
        return _WATCH_SECONDS

    def _after_fork(self) -> None:
        # A copy, since the calls of the parent's other threads never end here.
        version = self._current or self._inherited
        self._current, self._inherited, self._retired = None, version and replace(version), []
        self._watcher = CommandThread("rollouts")
        self._start_watching()


def _wait_for_gpus(model: nn.Module) -> None:
    if torch.cuda.is_initialized():  # which it never is in the child of a process that used it
        for device in {p.device for p in model.parameters() if p.device.type == "cuda"}:
            torch.cuda.synchronize(device)


class _TablesOnMeta(TorchFunctionMode):
    """Sends new matrices that may be tables to the meta device, on this thread alone.

    Each keeps a note of the device that it was meant for. The rest is built as usual, since no save
    holds the tensors that are not in the state dict.
    """

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._shapes = {(info.rows, info.dim) for info in store.tables.values()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and self._may_be_table(func, args, kwargs):
            device = torch.empty(0, device=kwargs.get("device")).device
            return intend(func(*args, **kwargs | {"device": "meta"}), device)
        if not (args and isinstance(first := args[0], Tensor) and first.is_meta):
            return func(*args, **kwargs)
        device = intended_device(first)
        if func in _MOVES:  # as by model.to("cuda")
            like = func(torch.empty(0, dtype=first.dtype, device=device), *args[1:], **kwargs)
            return intend(first.to(like.dtype, copy=like.device != device), like.device)
        if func == _SET_DATA:  # as by weight.data = first_values, and within model.to
            return func(first, intend(args[1].to("meta"), intended_device(args[1])))
        result = func(*args, **kwargs)
        return intend(result, device) if type(result) is Tensor and result.is_meta else result

    def _may_be_table(self, factory: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
        size = kwargs.get("size", args)
        size = tuple(size[0] if len(size) == 1 and isinstance(size[0], tuple | list) else size)
        if factory is not torch.empty:
            return size in self._shapes and kwargs.get("device") is None
        # One that is large and of another shape may be the table of a save that does not fit.
        return size in self._shapes or (len(size) == 2 and math.prod(size) >= _LARGE_ELEMENTS)


def _after_fork_in_child() -> None:
    _LOADING.release()
    for served in list(_open_models):
        served._after_fork()


@atexit.register
def _at_exit() -> None:
    # A thread that is inside torch when the interpreter ends aborts the process.
    for served in list(_open_models):
        served._watcher.stop()
        served._watcher.join(_RETRY_SECONDS)


os.register_at_fork(
    before=_LOADING.acquire, after_in_parent=_LOADING.release, after_in_child=_after_fork_in_child
)
