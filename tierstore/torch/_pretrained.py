"""`from_pretrained`: step into transformers' own load, between building a model and filling it."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tierstore._base.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tierstore._base.sizes import MIB
from tierstore._store.store import Store
from tierstore._store.tier import Tier, resolve_tiers
from tierstore.torch import _transformers
from tierstore.torch._checkpoints import Checkpoint
from tierstore.torch._state import override, slots
from tierstore.torch._survey import Survey
from tierstore.torch._tier import check_store, new_store, rows_of, serve
from tierstore.torch._weight import tiered_weights

_SMALLEST_BYTES = 64 * MIB
_DRAM = "2%"
_HUB_OPTIONS = (
    "cache_dir", "code_revision", "local_files_only", "proxies", "revision", "subfolder", "token",
    "trust_remote_code",
)  # fmt: skip


def from_pretrained(
    model_class: Any,
    name_or_folder: str | os.PathLike[str],
    *,
    dram: int | str = _DRAM,
    tiers: Sequence[Tier] | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    store: Store | None = None,
    share: str | None = None,
    **kwargs: Any,
) -> Any:
    """Load a model as ``model_class.from_pretrained`` does, but leave its large tables on disk.

    The tables are served from the checkpoint's own files, which must then not be changed. They are
    never read whole, and the outputs are the stock model's, bit for bit.

    Parameters
    ----------
    model_class
        A class of transformers, such as ``AutoModelForCausalLM``.
    name_or_folder
        A model on the hub, or a folder.
    dram
        The memory for the rows that are read most: a size, or a share of the tables.
    tiers
        As for `Store`, in place of `dram` and the checkpoint's files.
    include, exclude
        As for `tier`. Default: the tables of 64 MiB or more that are not tied to a dense layer.
    store
        A store that holds the tables already, as a worker gets from `Store.attach`.
    share
        A name by which workers attach to the new store.
    **kwargs
        For transformers, such as ``dtype``, ``device_map`` and ``revision``.

    Returns
    -------
    PreTrainedModel
        `store_of` gives its store.
    """
    _transformers.check_installed()
    if not (isinstance(model_class, type) and hasattr(model_class, "from_pretrained")):
        raise InvalidTypeError(
            f"model_class must be a class such as AutoModelForCausalLM, not {model_class!r}"
        )
    given_dram = None if dram == _DRAM else dram
    if store is not None:
        check_store(store, {"dram": given_dram, "tiers": tiers, "share": share})
    if tiers is None:
        tiers = [Tier("dram", dram), Tier("flash", in_place=True)]
    elif given_dram is not None:
        raise InvalidValueError("dram and tiers both say how much memory to use: pass only one")
    options, taken = {"tiers": resolve_tiers(tiers), "share": share}, []
    smallest_bytes = _SMALLEST_BYTES if include is None else 0
    stored = () if store is None else store.tables
    choose = partial(Survey, include=include, exclude=exclude, smallest_bytes=smallest_bytes)
    if store is not None and include is None:  # whatever its owner chose
        choose = partial(Survey, include=list(stored), exclude=exclude)

    def load(stock: Any, model: Any, given: Any, files: list[str], config: Any, *rest: Any) -> Any:
        if given is not None or config.device_mesh is not None:
            raise UnsupportedError("tables cannot be served from GGUF, or to a distributed model")
        checkpoint = Checkpoint(*files)
        survey, versions = _transformers.take_tables(
            model, checkpoint.state, config, choose, stored
        )
        taken.append((checkpoint, survey, rows_of(survey, versions, is_whole=store is None)))
        _transformers.place_anew(model, config, kwargs)
        override(model, "load_adapter", load_adapter)
        return stock(model, checkpoint.state, files, config, *rest)

    def load_adapter(model: Any, *arguments: Any, **named: Any) -> Any:
        serve_tables()  # the last step for an adapter's folder, which must not meet a blank table
        return model.load_adapter(*arguments, **named)

    def serve_tables() -> None:
        checkpoint, survey, rows = taken.pop()  # the class that holds `taken` is freed only later
        del survey.model.load_adapter
        served = store or on_failure.enter_context(new_store(survey, rows, {}, {}, options))
        checkpoint.check_unchanged()
        for module, name in ((m.module, m.attribute) for m in survey.members):
            # accelerate would load it again for each call, if it stayed a parameter.
            if getattr(getattr(module, "_hf_hook", None), "offload", False):
                vars(module)[name] = slots(module, name).pop(name)
        serve(survey, served, None if store is None else rows)

    with contextlib.ExitStack() as on_failure:
        with _transformers.ONE_LOAD:
            intercepted = _intercepted(model_class, load, name_or_folder, kwargs)
            loaded = intercepted.from_pretrained(name_or_folder, **kwargs)
        if taken:
            serve_tables()
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        if not any(map(tiered_weights, model.modules())):
            raise UnsupportedError(
                f"{model_class.__name__} has loaded {name_or_folder} in a way of its own, with its "
                "tables whole; for a model with its own code, pass trust_remote_code=True"
            )
        on_failure.pop_all()
    return loaded


def _intercepted(kind: Any, load: Callable[..., Any], name: Any, options: Mapping[str, Any]) -> Any:
    """Return a subclass that fills models through `load`, and whose models are of `kind` itself.

    Nothing of transformers is patched, so other threads are not affected.
    """
    body: dict[str, Any] = {"__module__": kind.__module__}
    if hasattr(kind, "_load_pretrained_model"):
        body["__new__"] = lambda cls, *arguments, **named: kind(*arguments, **named)
        body["_load_pretrained_model"] = staticmethod(partial(load, kind._load_pretrained_model))
    elif hasattr(kind, "_model_mapping"):
        intercept = partial(_intercepted, load=load, name=name, options=options)
        body["_model_mapping"] = _InterceptedClasses(_classes(kind, name, options), intercept)
    return type(kind.__name__, (kind,), body)


def _classes(auto_class: Any, name: Any, options: Mapping[str, Any]) -> Any:
    """Return an auto class's model classes, by configuration class, or else the model's own."""
    from transformers import AutoConfig

    if options.get("trust_remote_code"):
        hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
        config = options.get("config") or AutoConfig.from_pretrained(name, **hub)
        if auto_class.__name__ in getattr(config, "auto_map", ()):
            with torch.device("meta"):
                return {type(config): type(auto_class.from_config(config, **hub))}
    return auto_class._model_mapping


class _InterceptedClasses:
    def __init__(self, classes: Any, intercept: Callable[[Any], Any]) -> None:
        self._classes, self._intercept = classes, intercept

    def __iter__(self) -> Any:
        return iter(self._classes)

    def __contains__(self, config_class: type) -> bool:
        return config_class in self._classes

    def __getitem__(self, config_class: type) -> Any:
        kind = self._classes[config_class]
        return self._intercept(kind) if isinstance(kind, type) else [*map(self._intercept, kind)]
