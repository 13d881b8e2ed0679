"""How modules, compiled graphs and exported programs refer to a store."""

import gc
import secrets
import threading
import weakref
from typing import Any

import torch

from tierstore._base.errors import StoreClosedError, UnsupportedError
from tierstore._store import internal
from tierstore._store.store import Store
from tierstore.torch._openmp import share_torch_threads

_NONCE_BYTES = 8
_HANDLES: "weakref.WeakValueDictionary[bytes, Handle]" = weakref.WeakValueDictionary()
_ATTACHED: dict[str, Store] = {}
"""The shared stores that exported programs have asked for. They stay attached."""
_LOCK = threading.RLock()


class Handle:
    """What one model holds of its store. A copy of the model has a handle of its own."""

    def __init__(self, store: Store) -> None:
        share_torch_threads(store)
        name = internal.share_name(store)
        self.store, self.is_shared = store, name is not None
        # Operators take only tensors and constants. As a tensor the key is an input of the graph,
        # so another model reuses the compiled code. Its random part never names another store,
        # and the rest lets another process attach.
        key = secrets.token_bytes(_NONCE_BYTES) + (name or "").encode()
        with torch.inference_mode(False):
            self.key = torch.tensor(list(key), dtype=torch.uint8, device="cpu")
        with _LOCK:
            _HANDLES[key] = self

    def serves_other_models(self) -> bool:
        """Whether another model in this process reads the same store."""
        if self._count_models() > 1:
            gc.collect()  # a dropped model may be waiting in a reference cycle
        return self._count_models() > 1

    def _count_models(self) -> int:
        with _LOCK:
            return sum(handle.store is self.store for handle in _HANDLES.values())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handle":
        return Handle(self.store)

    def __reduce__(self) -> Any:
        if not self.is_shared:
            raise UnsupportedError(
                "a tiered model cannot be pickled, because its tables are in a private store; "
                "save model.state_dict(), which includes them, or use tier(model, share=NAME)"
            )
        return Handle, (self.store,)


def find_store(key: torch.Tensor) -> Store:
    """Return the store of a handle's key, attaching to it if the handle is not in this process."""
    content = key.numpy().tobytes()
    if handle := _HANDLES.get(content):
        return handle.store
    if not (name := content[_NONCE_BYTES:].decode()):
        raise StoreClosedError("the model that this graph was made from no longer exists")
    with _LOCK:
        if name not in _ATTACHED:
            _ATTACHED[name] = Store.attach(name)
            share_torch_threads(_ATTACHED[name])
        return _ATTACHED[name]
