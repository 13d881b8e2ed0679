"""How modules, compiled graphs and exported programs refer to a store."""

import gc
import secrets
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tierstore._base.errors import InvalidValueError, StoreClosedError, UnsupportedError
from tierstore._store import internal
from tierstore._store.requests import TableInfo
from tierstore._store.store import Store
from tierstore.torch._openmp import share_torch_threads

_NONCE_BYTES = 8
_HANDLES: "weakref.WeakValueDictionary[bytes, Handle]" = weakref.WeakValueDictionary()
_ATTACHED: dict[str, "Handle"] = {}
"""The shared stores that exported programs have asked for. They stay attached."""
_LOCK = threading.RLock()


class Handle:
    """What one model holds of its store. A copy of the model has a handle of its own.

    `tables` and `version` are what the store held when it was last known to fit the `model`.
    """

    def __init__(
        self,
        store: Store,
        tables: Mapping[str, TableInfo],
        version: str | None,
        model: nn.Module | None = None,
    ) -> None:
        share_torch_threads(store)
        self._tables, self._version = tables, version
        self._model = None if model is None else weakref.ref(model)
        self.reader = internal.reader_of(store)
        self.checked: object = None
        """After each lookup, whoever finds that the reader has another manifest calls `check`."""
        name = internal.share_name(store)
        self.store, self.is_shared = store, name is not None
        # Operators take only tensors and constants. As a tensor the key is an input of the graph,
        # so another model reuses the compiled code. Its random part never names another store,
        # and the rest lets another process attach, and says which version its dense layers fit.
        address = "" if name is None else f"{name} {version or ''}"
        key = secrets.token_bytes(_NONCE_BYTES) + address.encode()
        with torch.inference_mode(False):
            self.key = torch.tensor(list(key), dtype=torch.uint8, device="cpu")
        with _LOCK:
            _HANDLES[key] = self
            self.reader.models.add(self)

    def check(self) -> None:
        """Raise if a reload has brought tables or dense layers that do not fit the model."""
        from tierstore.torch._versions import check_dense_layers  # which needs this module

        manifest, saved = internal.contents(self.store)
        for name, old in self._tables.items():
            if _kind(new := manifest.tables.get(name, old)) != _kind(old):
                raise InvalidValueError(
                    f"table {name!r} is {_kind(old)} in the model, and since a reload it is "
                    f"{_kind(new)} in the store"
                )
        if saved and saved.version != self._version:
            check_dense_layers(self._model and self._model(), saved)
            self._version = saved.version
        self.checked = manifest

    def check_unchanged(self) -> None:
        """Raise if the model's dense layers have changed from those that the store keeps."""
        from tierstore.torch._versions import check_dense_layers

        (_, saved), model = internal.contents(self.store), self._model and self._model()
        if saved and saved.version == self._version and model is not None:
            cure = "Write a changed model with tierstore.torch.save, and roll that file out"
            check_dense_layers(model, saved, cure)

    def serves_other_models(self) -> bool:
        """Whether another model in this process reads the same store."""
        if len(self.reader.models) > 1:
            gc.collect()  # a dropped model may be waiting in a reference cycle
        return len(self.reader.models) > 1

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handle":
        model = self._model and self._model()
        return Handle(self.store, self._tables, self._version, memo.get(id(model), model))

    def __reduce__(self) -> Any:
        if not self.is_shared:
            raise UnsupportedError(
                "a tiered model cannot be pickled, because its tables are in a private store; "
                "save model.state_dict(), which includes them, or use tier(model, share=NAME)"
            )
        return Handle, (self.store, self._tables, self._version)


def _kind(table: TableInfo) -> str:
    return f"{'numbered' if table.max_rows is None else 'keyed'} with {table.dim} columns"


def find_handle(key: torch.Tensor) -> Handle:
    """Return the handle that has a key or, if that is not in this process, attach to its store."""
    content = key.numpy().tobytes()
    if handle := _HANDLES.get(content):
        return handle
    if not (address := content[_NONCE_BYTES:].decode()):
        raise StoreClosedError("the model that this graph was made from no longer exists")
    with _LOCK:
        if address not in _ATTACHED:
            name, _, version = address.partition(" ")
            _ATTACHED[address] = Handle(store := Store.attach(name), store.tables, version or None)
        return _ATTACHED[address]
