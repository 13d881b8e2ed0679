"""The folders that ``torch.distributed.checkpoint`` writes, read by torch's own reader."""

import pickle
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed import checkpoint
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from tierstore._base.errors import FileFormatError
from tierstore.torch._tensors import as_array, numpy_dtype

_OTHER_GLOBALS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("collections", "OrderedDict"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}


class _MetadataUnpickler(pickle.Unpickler):
    """torch unpickles the metadata unchecked. This builds only the records that belong there."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        record = vars(checkpoint.metadata).get(name)
        is_record = isinstance(record, type) and (
            module == record.__module__ == checkpoint.metadata.__name__
        )
        if not (is_dtype or is_record or (module, name) in _OTHER_GLOBALS):
            raise pickle.UnpicklingError(f"it holds a {module}.{name}, which is not loaded")
        return super().find_class(module, name)


def open_distributed(folder: Path) -> dict[str, "ShardedArray"]:
    """Return the tensors, unread."""
    try:
        with (folder / ".metadata").open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        reader = checkpoint.FileSystemReader(folder)
        reader.set_up_storage_reader(metadata, True)
        entries = metadata.state_dict_metadata.items()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise FileFormatError(f"{folder / '.metadata'} cannot be read: {error}") from error
    return {
        key: ShardedArray(reader, key, entry)
        for key, entry in entries
        if isinstance(entry, checkpoint.TensorStorageMetadata)
    }


class ShardedArray:
    """A saved tensor that can be sliced by rows. torch reads a shard whole, so the last is kept."""

    def __init__(self, reader: Any, key: str, entry: Any) -> None:
        self._reader, self._key, self._entry = reader, key, entry
        self.shape = tuple(entry.size)
        self.dtype = numpy_dtype(entry.properties.dtype)
        self._kept: dict[int, NDArray[Any]] = {}

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        if rows is Ellipsis:
            return self._read([0] * len(self.shape), list(self.shape))
        edges = sorted({0, self.shape[0], *(chunk.offsets[0] for chunk in self._entry.chunks)})
        parts = []
        for low, high in pairwise(edges):
            if low < rows.stop and rows.start < high:
                if low not in self._kept:
                    self._kept.clear()
                    self._kept[low] = self._read([low, 0], [high - low, self.shape[1]])
                parts.append(self._kept[low][max(rows.start - low, 0) : rows.stop - low])
        if rows.stop >= self.shape[0]:
            self._kept.clear()
        return np.concatenate(parts)

    def _read(self, offsets: list[int], shape: list[int]) -> NDArray[Any]:
        target = torch.empty(shape, dtype=self._entry.properties.dtype, device="cpu")
        part = checkpoint.ChunkStorageMetadata(torch.Size(offsets), target.shape)
        try:
            items = create_read_items_for_chunk_list(self._key, self._entry, [part])
            if sum(item.lengths.numel() for item in items) < target.numel():
                raise ValueError("its shards do not cover it")
            self._reader.read_data(checkpoint.LoadPlan(items), _Into(target)).wait()
        except MemoryError:
            raise
        except Exception as error:
            raise FileFormatError(
                f"{self._key!r} in {self._reader.path} cannot be read: {error}"
            ) from error
        return as_array(repr(self._key), target)


class _Into(checkpoint.DefaultLoadPlanner):
    """Has the reader put all that it reads into one tensor."""

    def __init__(self, target: torch.Tensor) -> None:
        super().__init__()
        self._target = target

    def lookup_tensor(self, index: Any) -> torch.Tensor:
        return self._target
