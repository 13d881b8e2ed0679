"""The three ways to look rows up, with their arguments checked, for any kind of store."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import TierStoreError
from tierstore._keys.given import read_keys
from tierstore._store.requests import bag_request, batch_request, out_array


class Calls:
    """Hands each call whole to one reader, and to the next if a reload came in between."""

    _reading: Any
    """Its ``reader`` has ``features``, and ``pool``, ``pool_bags`` and ``gather`` as `Lookups`."""

    def lookup(
        self,
        table: str,
        indices: Any,
        offsets: Any = None,
        *,
        mode: str | None = None,
        per_sample_weights: Any = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        out: Any = None,
    ) -> NDArray[np.float32]:
        """Pool bags of one table's rows, as ``torch.nn.functional.embedding_bag`` does.

        Parameters
        ----------
        table
            Its name.
        indices
            Row numbers, or keys: 1-D with `offsets`, or 2-D with one bag a row.
        offsets
            Where each bag starts in `indices`.
        mode, padding_idx
            Default: the table's.
        per_sample_weights
            A weight for each id, in mode ``"sum"``.
        include_last_offset
            Whether `offsets` ends with ``len(indices)``.
        out
            A float32 array to write to. Bad input leaves it as it was.

        Returns
        -------
        ndarray
            ``[bags, dim]``. An empty bag gives zeros.
        """
        while True:
            reader = self._reading.reader
            try:
                features = reader.features.for_bags(table, mode, padding_idx)
                if per_sample_weights is None and out is None:
                    return reader.pool_bags(features, indices, offsets, include_last_offset)
                if per_sample_weights is not None:
                    features.check_weighted()
                request = bag_request(indices, offsets, per_sample_weights, include_last_offset)
                return reader.pool(features, request, out)
            except TierStoreError as error:
                if not self._should_retry(reader, error):
                    raise

    def lookup_batch(
        self,
        indices: Any,
        offsets: Any,
        *,
        tables: Sequence[str] | None = None,
        per_sample_weights: Any = None,
        out: Any = None,
    ) -> NDArray[np.float32]:
        """Pool the bags of many features in one call, in FBGEMM's and TorchRec's layout.

        Parameters
        ----------
        indices
            The ids of all features, one feature after another.
        offsets
            ``features * batch + 1`` of them: bag ``b`` of feature ``f`` is at ``f * batch + b``.
        tables
            Each feature's table; repeats are allowed. Default: every table, in order.
        per_sample_weights, out
            As for `lookup`.

        Returns
        -------
        ndarray
            ``[batch, sum of dims]``, in feature order.
        """
        while True:
            reader = self._reading.reader
            try:
                features = reader.features.for_batch(tables)
                if per_sample_weights is not None:
                    features.check_weighted()
                request = batch_request(indices, offsets, per_sample_weights, len(features.names))
                return reader.pool(features, request, out)
            except TierStoreError as error:
                if not self._should_retry(reader, error):
                    raise

    def gather(self, table: str, ids: Any, *, out: Any = None) -> NDArray[Any]:
        """Return rows unpooled, in shape ``ids.shape + (dim,)``. A skipped id gives zeros.

        The result is float32. `out` is an array of that shape to write to: float32, or the
        table's own float type, which then gets the stored bits. Bad input leaves it as it was.
        """
        while True:
            reader = self._reading.reader
            try:
                if out is None:
                    features = reader.features.for_rows(table)
                else:
                    features = reader.features.for_rows_in(table, (out := out_array(out)).dtype)
                return reader.gather(features, read_keys("ids", ids), ids, out)
            except TierStoreError as error:
                if not self._should_retry(reader, error):
                    raise

    def _should_retry(self, reader: Any, error: TierStoreError) -> bool:
        """Return whether a call failed only because `reader` is out of date."""
        return False
