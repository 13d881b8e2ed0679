"""Saves: a store's rows and heat in one file, laid out as docs/save-format.md says."""

from tierstore._store.saving.header import ModelState
from tierstore._store.saving.reader import SavedStore, read_store
from tierstore._store.saving.writer import write_store

__all__ = ["ModelState", "SavedStore", "read_store", "write_store"]
