import gzip
import io
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from tests.support import need
from tests.traces.trace_support import refusal, samples_of, sized, totals
from tierstore.traces import open_trace
from tierstore.traces._formats import arrays as stored_arrays
from tierstore.traces._formats import source

INDICES = np.array([4, 5, 6, 7, 8, 9])
OFFSETS = np.array([0, 2, 2, 3, 3, 3, 3, 4, 6, 6])
LENGTHS = np.array([[2, 0, 1], [0, 0, 0], [1, 2, 0]], np.int32)
EXPECTED = [[[4, 5], [], [7]], [[], [], [8, 9]], [[6], [], []]]
TABLES = sized("table_0", "table_1", "table_2")


def npz(save=np.savez, **arrays):
    save(out := io.BytesIO(), **arrays)
    return out.getvalue()


def torch_file(indices=INDICES, **options):
    torch = need("torch")
    # Views into a longer storage, as torch.save keeps them.
    padded = torch.tensor([0, *indices, 0], dtype=torch.float32)
    lengths = torch.tensor(LENGTHS.T.copy()).T
    torch.save((padded[1:-1], torch.tensor(OFFSETS), lengths), out := io.BytesIO(), **options)
    return out.getvalue()


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(stored_arrays, "block_samples", lambda *_: 2)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "arrays",
    [
        {"offsets": OFFSETS, "lengths": LENGTHS},
        {"lengths": np.asfortranarray(LENGTHS)},
        {"offsets": OFFSETS.astype(">u4"), "tables": list(TABLES)},
        {"offsets": OFFSETS[:-1], "tables": list(TABLES)},
        {"lengths": LENGTHS.ravel(), "tables": list(TABLES)},
    ],
)
def test_npz_of_several_tables(write, save, arrays):
    trace = open_trace(write(npz(save, indices=INDICES, **arrays)), tables=TABLES)
    assert (trace.format, samples_of(trace)) == ("npz", EXPECTED)


@pytest.mark.parametrize(
    "arrays",
    [
        {"indices": INDICES, "offsets": [0, 2, 4, 6]},
        {"indices": INDICES, "offsets": [0, 2, 4]},
        {"indices": INDICES, "indptr": [0, 2, 4, 6]},
        {"indices": INDICES.reshape(3, 2)},
        {"indices": INDICES.reshape(1, 3, 2)},
    ],
)
def test_npz_of_one_table(write, arrays):
    trace = open_trace(write(npz(**arrays)), tables=sized("item"))
    assert samples_of(trace) == [[[4, 5]], [[6, 7]], [[8, 9]]]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"ids": INDICES}, "needs an array named indices"),
        ({"indices": INDICES, "offsets": [0, 4, 2, 6]}, "at sample 2"),
        ({"indices": INDICES, "offsets": [1, 6]}, "span 1 to 6"),
        ({"indices": INDICES, "offsets": [0, 7]}, "span 0 to 7"),
        ({"indices": INDICES, "offsets": OFFSETS, "lengths": LENGTHS[::-1]}, "disagree"),
        ({"indices": INDICES, "offsets": [0, 6], "lengths": LENGTHS}, "do not fit"),
        ({"indices": INDICES, "indptr": [0, 6], "format": b"csc"}, "tocsr"),
        ({"indices": [1.5]}, "not a whole number"),
        ({"indices": np.array([1, "a"], object)}, "array of object"),
    ],
)
def test_bad_npz_is_explained(write, arrays, cause):
    assert cause in refusal(write(npz(**arrays)))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("compress", [gzip.compress, bytes])
@pytest.mark.slow
def test_metas_files_as_torch_writes_them(write, zipped, compress):
    content = compress(torch_file(_use_new_zipfile_serialization=zipped))
    trace = open_trace(write(content), tables=TABLES)
    assert (trace.format, samples_of(trace)) == ("dlrm_datasets", EXPECTED)
    assert [table.rows for table in open_trace(write(content)).tables] == [3, 0, 3]
    assert "truncated" in refusal(write(content[:-20]))


IDS = np.arange(3 * 26).reshape(3, 26)


@pytest.mark.parametrize(
    "arrays",
    [
        {"X_int": IDS[:, :13], "X_cat": IDS.astype(float), "y": [True] * 3},
        {"X_cat_t": IDS.T},
        {str(table): IDS[:, table : table + 1] for table in reversed(range(26))},
        IDS,
        np.asfortranarray(IDS.astype(">i4")),
    ],
)
def test_criteo_as_arrays_has_a_table_for_each_column(write, arrays):
    np.save(out := io.BytesIO(), IDS if isinstance(arrays, dict) else arrays)
    path = write(npz(**arrays) if isinstance(arrays, dict) else gzip.compress(out.getvalue()))
    trace = open_trace(path, tables={f"t{n}": {"rows": 99, "columns": n} for n in range(26)})
    assert (samples_of(trace), trace.warnings) == (IDS[:, :, None].tolist(), ())


def test_declarations_and_names_settle_what_an_array_holds(tmp_path):
    np.save(path := tmp_path / "ids.npy", IDS[:, :5])
    assert samples_of(open_trace(path, tables=sized("item"))) == IDS[:, None, :5].tolist()
    assert len(open_trace(path, tables=sized("table_0")).tables) == 5
    assert len(open_trace(path, columns="0-2").tables) == 3
    np.save(path, IDS[0])
    assert totals(open_trace(path)) == (1, 26, 26, 26)
    np.save(path := tmp_path / "day_0_sparse.npy", IDS)
    assert totals(open_trace(path)) == (26, 3, 78, 78)
    assert "--format npy-bags" in refusal(path.rename(tmp_path / "sparse_bags.npy"))


@pytest.mark.parametrize("shape", [(1 << 40, 0), (1 << 16, 1 << 24, 0), (1 << 40, 1, 0)])
def test_endless_empty_bags_are_refused(write, shape):
    assert "the limit is" in refusal(write(npz(indices=np.empty(shape, np.int8))))


def test_what_unpacks_without_end_is_refused(write, monkeypatch):
    monkeypatch.setattr(source, "_UNPACKED_BYTES", 1000)
    content = npz(np.savez_compressed, indices=np.zeros(1 << 23, np.int8))
    assert "unpacks past the limit" in refusal(write(gzip.compress(content)))


@pytest.mark.slow
def test_checksums_are_verified_where_there_are_any(write):
    torch = need("torch")
    assert "CRC" in refusal(write(npz(indices=INDICES).replace(b"\x09\0\0\0\0", b"\x08\0\0\0\0")))
    torch.serialization.set_crc32_options(False)
    try:
        assert samples_of(open_trace(write(torch_file()), tables=TABLES)) == EXPECTED
    finally:
        torch.serialization.set_crc32_options(True)


@pytest.mark.parametrize("arrays", [{"y": [1]}, {"indices": ["a"]}, {"X_cat": [[0.5]]}])
def test_a_whole_file_of_something_else_is_not_called_damaged(write, arrays):
    assert "cannot be read as a trace" in refusal(write(npz(**arrays)))


@pytest.mark.slow
def test_ids_past_float32_are_refused(write):
    assert "lost its last digits" in refusal(write(torch_file(INDICES * 2**24)))
    assert "lost its last digits" in refusal(write(npz(indices=np.float32([2**24]))))
    assert open_trace(write(npz(indices=np.float32([2**24 - 1])))).lookups == 1


def test_a_pickle_cannot_call_anything(write, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    with zipfile.ZipFile(path := tmp_path / "batch.pt", "w") as archive:
        archive.writestr("batch/data.pkl", pickle.dumps(Touch(), 2))
    assert "only plain tensors" in refusal(path)
    assert not (tmp_path / "touched").exists()


@pytest.mark.slow
def test_reading_a_torch_file_does_not_import_torch(write):
    script = "import sys, tierstore.traces as t; t.open_trace(sys.argv[1])\n"
    script += "print('torch' in sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script, write(torch_file())], capture_output=True
    )
    assert result.stdout.strip() == b"False", result.stderr
