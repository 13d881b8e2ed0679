"""JIT options, set once for all compiled code, and the disk cache behind them.

Numba has no public way to replace its cache, so this module uses private names of Numba's, and
``pyproject.toml`` allows only the versions in which they are known to be there.
"""

import contextlib
import functools
import hashlib
import inspect
import logging
import os
import pickle
import re
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.runtime import rtsys

# No fast-math: sums must come out the same whichever way a batch is cut up.
_OPTIONS = {"nogil": True, "error_model": "numpy", "boundscheck": False}


def jit(function: Callable[..., Any]) -> Any:
    """Compile `function` at its first call, to run without the GIL, and cache it on disk.

    A change to its module, or to one of the package's that it imports, invalidates the cache.
    """
    return _cached(_dispatcher(function), function)


def c_function(function: Callable[..., Any], *, cache: bool = True) -> Any:
    """Compile a function of int64s now, so that compiled code can call it by its ``address``."""
    arguments = (numba.int64,) * function.__code__.co_argcount
    options = {name: value for name, value in _OPTIONS.items() if name != "nogil"}
    compiled = CFunc(function, (arguments, numba.int64), locals={}, options=options)
    (_cached(compiled, function) if cache else compiled).compile()
    return compiled


def inline(function: Callable[..., Any]) -> Any:
    """Mark `function` as a part of the compiled code that calls it; Python cannot call it."""
    return _dispatcher(function, forceinline=True, no_cpython_wrapper=True, pipeline_class=_Inner)


def subroutine(function: Callable[..., Any]) -> Any:
    """As `inline`, but a rare call stays a call, and so takes no registers from a hot loop."""
    return _dispatcher(function, forceinline=False, no_cpython_wrapper=True, pipeline_class=_Inner)


def _dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    compiled: Any = numba.njit(no_cfunc_wrapper=True, **_OPTIONS, **options)(function)
    # Numba would compile it again for each constant that a caller passes. LLVM folds those anyway.
    resolve, widen = compiled.get_call_template, numba.types.unliteral
    compiled.get_call_template = lambda args, kwargs: resolve(tuple(map(widen, args)), kwargs)
    return compiled


class _Inner(Compiler):
    """Compiles a function only as far as LLVM IR. Its callers optimise that, and make the code."""

    def __init__(self, typing: Any, target: Any, library: Any, *more: Any) -> None:
        super().__init__(typing, target, _Unoptimised(target.codegen(), "inner"), *more)
        # The context is this function's own. Numba needs some built-in to know the function by.
        self.state.targetctx.get_executable = lambda *_: object().__sizeof__


class _Unoptimised(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _cached(compiled: Any, function: Callable[..., Any]) -> Any:
    compiled._cache = _Cache(function)
    return compiled


class _Cache(NullCache):
    """One self-contained file for each compiled function, named by what it holds and checksummed.

    Numba's own cache numbers its files through a shared index, so two processes that compile
    different variants together can load each other's code. It misses changes to code that a
    function calls in another file, and it does not read a folder that it cannot write.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._source = function, Path(inspect.getfile(function))
        # Now, since the files may be replaced while the process runs the code that it imported.
        self._sources = _source_digest(function.__module__)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        for path in self._paths(sig, target_context.codegen()):
            try:
                content = path.read_bytes()
            except OSError:
                continue
            checksum, payload = content[:32], content[32:]
            if _digest(payload) == checksum:
                # Numba would import all that it can compile, which is most of a warm start's time.
                rtsys.initialize(target_context)
                return CompileResult._rebuild(target_context, *pickle.loads(payload))
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:  # it holds addresses of this process
            return
        payload = serialize.dumps(cres._reduce())
        for path in self._paths(sig, cres.codegen):
            with contextlib.suppress(OSError):
                _write(path, _digest(payload) + payload)
                return
        _warn_of_no_cache()

    def _paths(self, sig: Any, codegen: Any) -> list[Path]:
        """Return where the file may be. All are read, and the first that can be is written."""
        function, chosen = self._function, numba.config.CACHE_DIR
        # A closure's contents are left out: its qualified name must tell it apart.
        stem = f"{self._source.stem}.{function.__qualname__}".replace("<locals>.", "")
        code = function.__module__, function.__code__.co_firstlineno, sig, self._sources
        target = codegen.magic_tuple(), numba.__version__, sys.implementation.cache_tag
        name = f"{stem}.{_digest(repr((code, target)).encode()).hex()[:24]}.nbc"
        first = Path(chosen, "tierstore") if chosen else self._source.parent / "__pycache__"
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        return [first / name, home / "numba" / "tierstore" / name]


def _write(path: Path, content: bytes) -> None:
    # Not synced, unlike a user's file: the checksum finds what a crash leaves.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@functools.cache
def _warn_of_no_cache() -> None:
    logging.getLogger("tierstore").warning(
        "tierstore cannot save the code that it compiles, so every start will be slow: "
        "set NUMBA_CACHE_DIR to a folder that can be written, or that was filled on such a CPU"
    )


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


@functools.cache
def _source_digest(name: str) -> str:
    """Return a digest of a module and of all that it imports, however indirectly."""
    found, waiting = {}, [name]
    while waiting:
        if (name := waiting.pop()) not in found:
            found[name], imported = _read_module(name)
            waiting += imported
    return _digest(b"".join(found[name] for name in sorted(found))).hex()


@functools.cache
def _read_module(name: str) -> tuple[bytes, list[str]]:
    """Return a module's digest, and the modules of this package or its folder that it imports."""
    module = sys.modules[name]
    path = Path(inspect.getfile(module))
    source = path.read_bytes()
    names = re.findall(r"^from ([\w.]+) import ", source.decode(), re.MULTILINE)
    if path.stem != "__init__":  # a package has whichever of its modules happen to be loaded
        names += [value.__name__ for value in vars(module).values() if inspect.ismodule(value)]
    ours = (n for n in names if n.startswith("tierstore.") or path.with_name(f"{n}.py").exists())
    return _digest(source), [n for n in ours if n in sys.modules]
