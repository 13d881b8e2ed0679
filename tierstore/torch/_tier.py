"""`tier`: put a model's tables in a store, then have its modules read from there."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from tierstore._base.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from tierstore._store import internal
from tierstore._store.store import Store
from tierstore._store.tier import resolve_tiers
from tierstore.torch import _loading, _state, _transformers
from tierstore.torch._checkpoints import Checkpoint, StateDict
from tierstore.torch._forms import BYTES, Arrays, MatrixForm
from tierstore.torch._loading import make_table, one_version, own_rows
from tierstore.torch._modules import refuse_training
from tierstore.torch._operators import Handle
from tierstore.torch._saves import (
    Save,
    check_dense_layers,
    check_rows,
    decode_state,
    encode_state,
    match_tables,
    share_tensors,
)
from tierstore.torch._survey import Member, Survey, by_table, join, own_tensors
from tierstore.torch._tensors import intended_device
from tierstore.torch._weight import BoundTable, TieredWeight, tiered_weights, trains


def tier(
    model: nn.Module,
    *,
    checkpoint: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    dtype: str | Mapping[str, str] | None = None,
    page_rows: int | Mapping[str, int] | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    store: Store | None = None,
    **store_options: Any,
) -> Store:
    """Move a model's embedding tables into one store, and serve them from it.

    The model is called as before, and lets go of its tables. Each table's ``weight`` becomes a
    tensor that looks rows up in the store. A table that is tied to a dense layer stays in the
    model. If anything is refused or fails, the model is left as it was.

    Parameters
    ----------
    model
        A model whose tables are on the CPU or the meta device. It is changed in place. To train
        its other layers afterwards, freeze the tables.
    checkpoint
        A safetensors, ``.npy`` or ``.pt`` file, an index of shards, a folder of such files, a
        distributed checkpoint, a save of a store or of a whole model, or a mapping from table
        names or state-dict keys to tensors, arrays or files.
        Tables are streamed from it. Unless it holds tables alone, the
        rest is loaded by a strict ``load_state_dict``, or by transformers if the model is theirs.
    dtype, page_rows
        As for `Table`: for all tables, or for some by name. By default each keeps its format.
    include, exclude
        Shell-style patterns of module paths: the tables to tier, and those to leave.
    store
        A store that holds the tables already, to use in place of a new one. It is refused if it
        holds another version than the checkpoint.
    **store_options
        As for `Store`. Unless they set ``threads`` or ``pin``, lookups run on torch's own threads.

    Returns
    -------
    Store
        Its tables are named by module path. The model keeps it alive.

    Raises
    ------
    TierStoreError
        Naming the module that cannot be honoured, or what the checkpoint or the store lacks.
    """
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    saved = Save.at(checkpoint)
    whole = None if saved is None else saved.whole
    if store is not None:
        check_store(store, {"dtype": dtype, "page_rows": page_rows, **store_options})
        if saved is not None and whole is None:
            raise InvalidValueError(
                "store and checkpoint would both give the tables: pass only one"
            )
        if whole and whole.version != store.stats().version:
            raise InvalidValueError(
                f"the store holds another version than {checkpoint}, which is {whole.version}: "
                "open the store from that file, or pass only one of the two"
            )
    choose, is_given = partial(Survey, include=include, exclude=exclude), store is not None
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(_state.snapshot(model))
        if saved is not None and whole is not None:
            tables, state = decode_state(whole.data)
            choose = partial(choose, include=tables) if include is exclude is None else choose
            opened = Checkpoint()
            survey, rows = _load(model, state, state, choose, saved.tables, on_failure)
        elif checkpoint is None or saved is not None:
            opened, survey, rows = Checkpoint(), choose(model), dict[str, Arrays]()
        else:
            opened, stored = Checkpoint(checkpoint), () if store is None else store.tables
            survey, rows = _load(model, checkpoint, opened.state, choose, stored, on_failure)
        if store is None and saved is None:
            rows |= {n: own_rows(n, ms[0]) for n, ms in survey.tables.items() if n not in rows}
        if checkpoint is not None or store is not None:
            _loading.leave_nothing_on_meta(survey)
        dtypes = by_table("dtype", dtype, survey.tables)
        pages = by_table("page_rows", page_rows, survey.tables)
        if store is None:
            if saved is not None:
                store = saved.open(survey, dtypes, pages, store_options)
            else:
                store = new_store(survey, rows, dtypes, pages, store_options)
            on_failure.callback(store.close)
        opened.check_unchanged()
        serve(survey, store, rows if is_given else None)
        on_failure.pop_all()
    return store


def store_of(model: nn.Module) -> Store:
    """Return the store that serves a tiered model's tables."""
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    stores = {w.table.handle.store for m in model.modules() for w in tiered_weights(m).values()}
    if len(stores) != 1:
        held = f"tables in {len(stores)} stores; ask of one part" if stores else "no tiered table"
        raise InvalidValueError(f"this {type(model).__name__} has {held}")
    return stores.pop()


def save(model: nn.Module, path: str | os.PathLike[str]) -> str:
    """Write a tiered model's tables, their heat and the rest of its state to one file, atomically.

    The rows are streamed, and nothing is pickled. ``tier(checkpoint=)``, `Store.open` and
    ``tierstore share`` take the file.

    Returns
    -------
    str
        The save's version, which `attach` and ``Store.stats`` report.
    """
    store, model = store_of(model), getattr(model, "_orig_mod", model)
    modules = model.named_modules(remove_duplicate=False)
    weights = {join(at, name): w for at, m in modules for name, w in tiered_weights(m).items()}
    for handle in {weight.table.handle for weight in weights.values()}:
        handle.check()  # a reload may have brought another version's rows
    return internal.save_model(store, path, encode_state(list(weights), _state.other_state(model)))


def load_from(store: Store, model: nn.Module) -> str | None:
    """Give a new model all that a store holds, and return its version. A failure spoils it."""
    model, (_, saved) = getattr(model, "_orig_mod", model), internal.contents(store)
    tables, state = decode_state(saved.data) if saved else (None, StateDict())
    choose = partial(Survey, include=tables, exclude=None)
    survey, _ = _load(model, state, state, choose, store.tables, contextlib.ExitStack())
    _loading.leave_nothing_on_meta(survey)
    serve(survey, store)
    share_tensors(model, state)
    return saved.version if saved else None


def check_store(store: object, options: Mapping[str, Any]) -> None:
    """Refuse a ``store`` argument that is no open store, or that comes with a new one's options."""
    if not isinstance(store, Store):
        raise InvalidTypeError(
            f"store must be a Store, from Store.open or Store.attach, not {type(store).__name__}"
        )
    store.__enter__()  # refuses a closed one
    if given := [name for name, value in options.items() if value is not None]:
        raise InvalidValueError(f"{given[0]} is for a new store, and cannot be given with store")


def _load(
    model: nn.Module,
    checkpoint: object,
    state: StateDict,
    choose: Callable[[nn.Module], Survey],
    stored: Collection[str],
    on_failure: contextlib.ExitStack,
) -> tuple[Survey, dict[str, Arrays]]:
    """Load all but the tables, and return the rows of those that the checkpoint holds."""
    if isinstance(checkpoint, str | os.PathLike) and Path(checkpoint).suffix == ".npy":
        tables = list(choose(model).tables.values())
        if len(tables) == len(state) == 1:  # a lone array is the only table, whatever its name
            state = StateDict(zip(tables[0][0].keys("weight"), state.values(), strict=False))
    state = _loading.renamed(state, model)
    if _state.is_pretrained(model):
        survey, versions, is_alone = _transformers.load(model, state, choose, stored)
    else:
        survey = choose(model)
        written = {own_tensors(module)[name] for module, name in survey.others.values()}
        on_failure.callback(_state.snapshot(model, written))
        versions, is_alone = _loading.load(survey, state, may_be_alone=not stored)
    # Only a mapping of tables may leave some out. Elsewhere, that is far more likely a wrong name.
    is_whole = not (stored or (is_alone and isinstance(checkpoint, Mapping)))
    return survey, rows_of(survey, versions, is_whole=is_whole)


def rows_of(survey: Survey, versions: _loading.Versions, *, is_whole: bool) -> dict[str, Arrays]:
    """Return the rows of each table that a checkpoint holds, which may have to be all."""
    rows = {}
    for name, (first, *_) in survey.tables.items():
        if versions[name]:
            rows[name] = one_version(first.form, name, versions[name])
        elif is_whole:
            keys = " with ".join(repr(first.keys(key)[0]) for key in first.form.keys)
            raise UnknownNameError(f"the checkpoint has no {keys}")
    return rows


def new_store(
    survey: Survey,
    rows: Mapping[str, Arrays],
    dtypes: Mapping[str, str],
    page_rows: Mapping[str, int],
    options: Mapping[str, Any],
) -> Store:
    """Return a store of the survey's tables."""
    in_place = options.get("tiers") is not None and resolve_tiers(options["tiers"])[-1].in_place
    tables = {
        name: make_table(name, members, rows[name], dtypes.get(name), page_rows.get(name), in_place)
        for name, members in survey.tables.items()
    }
    return Store(tables, **options)


def serve(survey: Survey, store: Store, rows: Mapping[str, Arrays] | None = None) -> None:
    """Have the survey's modules read from a store. It changes nothing unless that fits.

    `rows` come with a store from elsewhere, and are those that the model's checkpoint holds.
    """
    manifest, saved = internal.contents(store)
    names = match_tables(survey, store, "the store")
    if rows is not None:
        for name, arrays in rows.items():
            check_rows(store, names[name], survey.tables[name][0].form, arrays)
        if saved is not None:
            check_dense_layers(survey.model, saved)
    tables = {name: manifest.tables[name] for name in names.values()}
    handle = Handle(store, tables, manifest.version, survey.model)
    weights: dict[object, TieredWeight] = {}
    for name, members in survey.tables.items():
        for member in members:
            # Modules that have one matrix, or one quantised table, go on having one weight.
            form, old = member.form, None
            if isinstance(form, MatrixForm):
                old = getattr(member.module, member.attribute)
                form = MatrixForm(form.rows, form.dim, old.dtype)
            if (key := name if old is None else old) not in weights:
                table = BoundTable(handle, names[name], form)
                device = "cpu" if old is None else intended_device(old)
                weights[key] = TieredWeight(table, table.element, device, trains(old))
            if isinstance(member.module, nn.EmbeddingBag) and tables[names[name]].dtype == BYTES:
                member.kind = None  # ours would add the bytes up, which `F.embedding_bag` refuses
            _convert(member, weights[key])
    for collection in survey.collections.values():
        collection.convert()
    _state.override(survey.model, "load_state_dict", _state.load_state_dict)
    for module in filter(_state.is_pretrained, survey.model.modules()):
        _state.override(module, "save_pretrained", _transformers.save_pretrained)


def _convert(member: Member, weight: TieredWeight) -> None:
    module = member.module
    if not isinstance(member.form, MatrixForm):  # its children and buffers are the packed rows
        module._modules.clear()
        module._buffers.clear()
        vars(module).setdefault("include_last_offset", True)
        vars(module).update(mode=member.mode, padding_idx=None, max_norm=None)
        module.num_embeddings, module.embedding_dim = weight.shape
    if member.kind is not None:
        module.__class__ = member.kind
    elif not tiered_weights(module):
        module.register_forward_pre_hook(refuse_training)
    _state.hold(module, member.attribute, weight)
