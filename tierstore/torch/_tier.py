"""`tier`: put a model's tables in a store, then have its modules read from there."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore._store.store import Store
from tierstore.torch import _state
from tierstore.torch._checkpoints import open_checkpoint
from tierstore.torch._handle import Handle
from tierstore.torch._loading import Sources
from tierstore.torch._members import Member
from tierstore.torch._modules import refuse_training
from tierstore.torch._patterns import by_table
from tierstore.torch._stores import is_save, match_tables, open_save
from tierstore.torch._survey import Survey
from tierstore.torch._ties import untie
from tierstore.torch._weight import BoundTable, TieredWeight

_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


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
        A model whose tables are on the CPU or the meta device. It is changed in place. Afterwards
        it must run in evaluation mode or without gradients.
    checkpoint
        A safetensors, ``.npy`` or ``.pt`` file, an index of shards, a folder of such files, a
        distributed checkpoint, a store's save, or a mapping from table names or state-dict keys
        to tensors, arrays or files. Tables are streamed from it. The model's other parameters and
        buffers are loaded too, if it has them.
    dtype, page_rows
        As for `Table`: for all tables, or for some by name. By default each keeps its format.
    include, exclude
        Shell-style patterns of module paths: the tables to tier, and those to leave.
    store
        A store that holds the tables already, to use in place of a new one.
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
    if store is not None:
        _check_binding(store, checkpoint, {"dtype": dtype, "page_rows": page_rows, **store_options})
    save, checkpoint = (checkpoint, None) if is_save(checkpoint) else (None, checkpoint)
    arrays = {} if checkpoint is None else open_checkpoint(checkpoint)
    with contextlib.ExitStack() as on_failure:
        untie(model, arrays, store, save, on_failure)
        survey = Survey(model, include, exclude)
        dtypes = by_table("dtype", dtype, survey.tables)
        pages = by_table("page_rows", page_rows, survey.tables)
        sources = Sources(checkpoint, arrays, survey)
        if store is not None:
            weights = _weights(survey, store)
            assignments = sources.assignments(required=True)
        else:
            if save is not None:
                assignments = sources.assignments(required=True)
                store = open_save(save, survey, dtypes, pages, store_options)
            else:
                tables = {n: sources.table(n, dtypes.get(n), pages.get(n)) for n in survey.tables}
                assignments = sources.assignments(required=False)
                store = Store(tables, **store_options)
            on_failure.callback(store.close)
            weights = _weights(survey, store)
        replacements = _replacements(survey, weights)
        on_failure.pop_all()

    # Nothing can fail from here on, so these changes to the model need no undoing.
    for assignment in assignments:
        held = assignment.module._parameters, assignment.module._buffers
        held[assignment.name not in held[0]][assignment.name] = assignment.value
    for member, weight in weights.items():
        if member.kind is None:
            _state.hold(member.module, member.attribute, weight)
            if member.behaviour.trainable:
                member.module.register_forward_pre_hook(refuse_training)
    _swap(model, replacements)
    _state.load_whole_or_not_at_all(model)
    return store


def _check_binding(store: object, checkpoint: object, options: Mapping[str, Any]) -> None:
    if not isinstance(store, Store):
        raise InvalidTypeError(
            f"store must be a Store, from Store.open or Store.attach, not {type(store).__name__}"
        )
    store.__enter__()  # refuses a closed one
    if given := [name for name, value in options.items() if value is not None]:
        raise InvalidValueError(f"{given[0]} is for a new store, and cannot be given with store")
    if is_save(checkpoint):
        raise InvalidValueError("store and checkpoint would both give the tables: pass only one")


def _weights(survey: Survey, store: Store) -> dict[Member, TieredWeight]:
    names = match_tables(survey.tables, store.tables, "the store")
    handle = Handle(store)
    weights: dict[Member, TieredWeight] = {}
    for name, members in survey.tables.items():
        first = members[0].behaviour
        weight = TieredWeight(BoundTable(handle, names[name], first.form), first.output_dtype)
        weights |= dict.fromkeys(members, weight)
    return weights


def _replacements(
    survey: Survey, weights: Mapping[Member, TieredWeight]
) -> dict[nn.Module, nn.Module]:
    new: dict[nn.Module, nn.Module] = {
        member.module: member.kind(weight, member.behaviour)
        for member, weight in weights.items()
        if member.kind
    }
    for module, collection in survey.collections.items():
        members = {name: new[member.module] for name, member in collection.members.items()}
        new[module] = collection.build(members)
        new[module]._modules.update(collection.extras)
    for original, replacement in new.items():
        replacement.training = original.training
        for name, value in vars(original).items():
            # What a program has noted on a module stays there, unless it could hold the rows.
            noted = not (name[0] == "_" or isinstance(value, Tensor) or hasattr(replacement, name))
            if noted or name in _HOOKS:
                vars(replacement)[name] = value
    return new


def _swap(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    if model in replacements:  # it has no parent to hold another module
        model.__class__, model.__dict__ = type(replacements[model]), vars(replacements[model])
        for name, weight in _state.tiered_weights(model).items():
            _state.hold(model, name, weight)
        return
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in replacements and parent not in replacements:
                parent._modules[name] = replacements[child]
