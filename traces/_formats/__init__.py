"""The table of formats, and the choice among them by a file's content."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tierstore._base.errors import FileFormatError, InvalidValueError
from tierstore.traces._formats import (
    arrays,
    criteo,
    delimited,
    dlrm_datasets,
    jsonl,
    matrix_market,
    pairs,
    parquet,
    raw,
    sequences,
)
from tierstore.traces._formats.source import ZIP_MAGIC, Source, TraceFile
from tierstore.traces._ids import choices


class TraceFormat(NamedTuple):
    holds: str
    """What a file of this format holds, for the help and for refusals."""
    read: Callable[[TraceFile], Source]
    fits: Callable[[TraceFile], bool] | None = None
    """A strict test of a file's start. A format without one must be named."""
    has_records: bool = False
    """Whether ``--bag`` and ``--time`` apply."""


_F = TraceFormat
FORMATS = {
    "delimited": _F("CSV, TSV or other text in columns", delimited.read, None, True),
    "parquet": _F("Parquet, native or not", parquet.read, parquet.fits, True),
    "jsonl": _F("a JSON object on each line", jsonl.read, jsonl.fits, True),
    "sequences": _F("an owner and its ids on each line", sequences.read, sequences.fits),
    "bags": _F("a bag of ids on each line", partial(sequences.read, owners=False)),
    "libsvm": _F("lines of id:value", pairs.read_libsvm, pairs.fits_libsvm),
    "libsvm-weighted": _F("label:weight, then id:value", pairs.read_weighted, pairs.fits_either),
    "libsvm-unlabelled": _F("id:value with no label", pairs.read_unlabelled, pairs.fits_either),
    "libffm": _F("lines of field:id:value", pairs.read_libffm, pairs.fits_libffm),
    "slots": _F("lines of slot:id", pairs.read_slots, pairs.fits_slots),
    "criteo": _F("Criteo's click log", criteo.read, criteo.fits),
    "matrix-market": _F("a sparse matrix as text", matrix_market.read, matrix_market.fits, True),
    "dlrm_datasets": _F("Meta's three tensors", dlrm_datasets.read, dlrm_datasets.fits),
    "npz": _F("NumPy arrays", arrays.read_npz, arrays.fits_npz),
    "npy": _F("an array with a table in each column", arrays.read_npy, arrays.fits_npy),
    "npy-bags": _F("an array with a bag in each row", arrays.read_bags, arrays.fits_bags),
    "oracle-general": _F("libCacheSim's records", raw.read, raw.fits_oracle),
    **{name: _F("raw keys", partial(raw.read, format=name)) for name in raw.KEY_TYPES},
}
ALIASES = {"native": "parquet", "csv": "delimited", "tsv": "delimited"}


def find_format(file: TraceFile) -> str | None:
    """Return the name of a file's format, or None if it is empty, as parts of a set can be."""
    if not file.start:  # Parquet never is, unless it is damaged
        return "parquet" if file.format == "parquet" or file.path.suffix == ".parquet" else None
    name = file.format or _detect(file)
    if file.ordering and not FORMATS[name].has_records:
        need = "--bag and --time need delimited text, JSON Lines, Matrix Market or Parquet"
        raise InvalidValueError(f"{need}; {file.path} is read as {name}")
    return name


def _detect(file: TraceFile) -> str:
    fitting = [name for name, format in FORMATS.items() if format.fits and format.fits(file)]
    if file.is_text:
        # All text has columns, if only one. The delimited reader refuses what it is unsure of.
        usable = (name for name in fitting if FORMATS[name].has_records or not file.ordering)
        fitting = list(usable) or ["delimited"]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        readings = {f"--format {name}": f"it holds {FORMATS[name].holds}" for name in fitting}
        problem = f"fits more than one format; {choices(readings)}"
    elif file.start.startswith(ZIP_MAGIC):
        problem = "is a zip archive or a workbook; unpack it, or save it as CSV or Parquet"
    elif file.start[257:262] == b"ustar":
        problem = "is a tar archive; unpack it"
    else:
        problem = (
            "is binary, in no format that can be told from its content; if you know that it holds "
            f"nothing but keys, name their type with --format: {', '.join(raw.KEY_TYPES)}; "
            "libCacheSim's records of 24 bytes are oracle-general"
        )
    raise FileFormatError(f"{file.path} {problem}")
