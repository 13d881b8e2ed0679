"""Serve the embedding tables of a PyTorch, TorchRec or transformers model from a store."""

import importlib.util

from tierstore._base.errors import MissingExtraError

if importlib.util.find_spec("torch") is None:
    raise MissingExtraError("tierstore.torch needs PyTorch: pip install 'tierstore[torch]'")

from tierstore.torch._pretrained import from_pretrained
from tierstore.torch._served import attach
from tierstore.torch._tier import save, store_of, tier

__all__ = ["attach", "from_pretrained", "save", "store_of", "tier"]
