"""What a row format must say: its size, and how floats turn into its bytes and back."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.sizes import ceil_div

Packed = NDArray[np.uint8]
"""Rows in a stored format: ``[rows, row_bytes]``."""
Decoder = Callable[[Any, int, int], Any]
"""``(values, column, lanes)`` emits so many floats, from a column of the values at an address."""


@dataclass(frozen=True)
class RowFormat(ABC):
    """A row is its values, and then perhaps some *parameters*, such as a scale."""

    name: str
    bits: int
    """Of one value."""
    step: float
    """The most that rounding moves a value, as a share of its row's largest."""
    save_version: int
    """The first that can hold it. A new format needs a new version."""
    element_name: str = ""
    """The type of one value, if NumPy or ml_dtypes has it."""
    parameter_name: str = "float32"
    parameter_count: int = 0

    @functools.cached_property
    def element(self) -> np.dtype[Any]:
        """The type of one value."""
        if hasattr(np, self.element_name):
            return np.dtype(self.element_name)
        # Importing this can take over a second, which only users of its types should wait for.
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.element_name))

    def value_bytes(self, dim: int) -> int:
        """Return the size of a row's values."""
        return ceil_div(dim * self.bits, 8)

    def row_bytes(self, dim: int) -> int:
        """Return the size of one stored row."""
        return self.value_bytes(dim) + self.parameter_count * np.dtype(self.parameter_name).itemsize

    def parameters(self, packed: Packed, dim: int) -> NDArray[Any]:
        """Return those of stored rows: ``[rows, parameter_count]``."""
        return np.ascontiguousarray(packed[:, self.value_bytes(dim) :]).view(self.parameter_name)

    def assemble(self, value_bytes: Packed, parameters: NDArray[Any]) -> Packed:
        """Return stored rows from their packed values and their parameters."""
        parameters = np.ascontiguousarray(parameters, dtype=self.parameter_name)
        return np.ascontiguousarray(np.hstack([value_bytes, parameters.view(np.uint8)]))

    def fbgemm_bytes(self, dim: int) -> int:
        """Return the size of a row in FBGEMM's table-batched layout, without padding."""
        return self.row_bytes(dim)

    def from_fbgemm(self, rows: Packed) -> Packed:
        """Return stored rows from unpadded ones in that layout."""
        return rows

    def check(self, packed: Packed, dim: int, first_row: int, layout: str) -> None:  # noqa: B027
        """Raise if rows that someone else packed cannot be pooled."""

    @abstractmethod
    def encode(self, values: NDArray[Any]) -> tuple[Packed, NDArray[np.bool_]]:
        """Return the stored rows, and for each whether the format could not hold it."""

    @abstractmethod
    def decode(self, packed: Packed, dim: int) -> NDArray[np.float32]:
        """Return stored rows as float32."""

    @abstractmethod
    def decoder(self, builder: Any, row: Any, dim: int) -> Decoder:
        """Do as `decode` in LLVM IR, for the row at an address. Read no byte outside it."""
