"""How fast a dry replay reads the native format, and how its memory follows the trace.

    python -m benches.replay_scale [zipf] [drift] [mlperf] [first-run] [--json FILE]

Each case runs the ``tierstore`` command in a new process, and takes its wall time and peak resident
memory from outside, so start-up, imports and reading all count. Traces are generated.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benches.common import format_table, hardware_line, write_json

_COMMAND = [sys.executable, "-m", "tierstore"]
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
_ZIPF_LOOKUPS_PER_SAMPLE = 80


def measure(case, *arguments, env=None):
    """Run one replay, and return its figures."""
    start = time.perf_counter()
    command = [*_COMMAND, "replay", "--json", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    seconds = time.perf_counter() - start
    if process.returncode:
        raise SystemExit(f"{case}: the replay failed")
    result = json.loads(printed)
    return {
        "case": case,
        "rows": sum(table["rows"] for table in result["settings"]["tables"].values()),
        "lookups": result["trace"]["lookups"],
        "seconds": seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss * _MAXRSS_UNIT_BYTES,
    }


def generated(folder, workload, samples):
    """Return a native trace, written by another process so that this one stays small."""
    path = folder / f"{workload}-{samples}.parquet"
    if not path.exists():
        options = ["--workload", workload, "--samples", str(samples), str(path)]
        subprocess.run([*_COMMAND, "generate", *options], check=True, stdout=subprocess.DEVNULL)
    return path


def _frequency(case, path):
    return measure(case, path, "--dry", "--policy", "frequency", "--batch", 1024)


def _zipf(folder, millions):
    path = generated(folder, "zipf", millions * 10**6 // _ZIPF_LOOKUPS_PER_SAMPLE)
    return _frequency(f"zipf, {millions}M", path)


def zipf(folder):
    return [_zipf(folder, 20), _zipf(folder, 200)]


def drift(folder):
    return [_frequency("drift", generated(folder, "drift", 3_000_000))]


def mlperf(folder):
    path = generated(folder, "mlperf", 131_072)
    return [
        _frequency("mlperf", path),
        measure("mlperf, 3 policies", path, "--dry"),
    ]


def first_run(folder):
    with tempfile.TemporaryDirectory() as empty_cache:
        env = {**os.environ, "NUMBA_CACHE_DIR": empty_cache}
        return [measure(f"built-in, real, {run} run", env=env) for run in ("first", "second")]


CASES = {"zipf": zipf, "drift": drift, "mlperf": mlperf, "first-run": first_run}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--folder", type=Path, help="keep the traces here for the next run")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        measure("filling the cache of compiled code", "--dry")
        results = [row for case in options.cases or CASES for row in CASES[case](folder)]
    headers = ["case", "rows", "lookups", "seconds", "CPU seconds", "M lookups/s", "peak MB"]
    rows = [
        [
            row["case"],
            f"{row['rows']:,}",
            f"{row['lookups']:,}",
            f"{row['seconds']:.1f}",
            f"{row['cpu_seconds']:.1f}",
            f"{row['lookups'] / row['seconds'] / 1e6:.1f}",
            f"{row['peak_bytes'] / 1e6:,.0f}",
        ]
        for row in results
    ]
    print(f"Measured on {hardware_line()}", format_table(headers, rows), sep="\n\n")
    if options.json:
        write_json(options.json, {"results": results})


if __name__ == "__main__":
    main()
