"""Recognise the tables that one module holds. Changes nothing."""

import dis
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn import quantized

from tierstore._base.errors import UnsupportedError
from tierstore.torch import _modules
from tierstore.torch._forms import BYTES, Form, MatrixForm, QuantisedTensorForm, exact_format
from tierstore.torch._modules import TieredTable
from tierstore.torch._state import state_key

UNKNOWN = "it is an embedding module that tierstore does not know"
# What a subclass may define and still behave, once built, exactly as its base does.
_HARMLESS = {"reset_parameters", "extra_repr", "_abc_impl"}
_PLAIN = {nn.Embedding: _modules.TieredEmbedding, nn.EmbeddingBag: _modules.TieredEmbeddingBag}


@dataclass(eq=False)
class Member:
    """One module's use of a table."""

    module: nn.Module
    kind: type[TieredTable] | None
    """The module's class once it is tiered. With None it keeps its own."""
    form: Form
    tensors: Callable[[], Mapping[str, Tensor]]
    """Returns its rows, by the keys of its form. Some modules have to unpack a copy."""
    identity: Hashable
    """Equal for members that share their table."""
    attribute: str = "weight"
    obstacle: str | None = None
    """Why it cannot be tiered, which matters only if it is chosen."""
    mode: str = "sum"
    padding_idx: int | None = None
    paths: list[str] = field(default_factory=list)
    """Those of its module."""

    @property
    def names(self) -> list[str]:
        """What its table may be called: by the module's path alone, if it is the ``weight``."""
        if self.attribute == "weight":
            return [path or "weight" for path in self.paths]
        return self.keys("weight")

    def keys(self, key: str) -> list[str]:
        """Return where the model's state dict has one of its form's keys."""
        return [join(path, state_key(self.attribute, key)) for path in self.paths]


@dataclass(frozen=True)
class Collection:
    """A module that serves several members in one call."""

    container: str
    members: Mapping[str, Member]
    build: Callable[[], nn.Module]
    """Returns its replacement, once its members are tiered."""
    quantised: bool
    """Then its members are no use without it, so all are tiered or none."""


def join(path: str, name: str) -> str:
    """Return the state-dict key of `name` within the module at `path`."""
    return f"{path}.{name}" if path else name


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's parameters and buffers, without its children's."""
    slots = [*module._parameters.items(), *module._buffers.items()]
    return {name: tensor for name, tensor in slots if tensor is not None}


def address(tensor: Tensor) -> int:
    """Return where a tensor's values start or, if it has none, where it is itself."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (plain and tensor.data_ptr()) or id(tensor)


def refusal(module: nn.Module, path: str, reason: str) -> UnsupportedError:
    """Return the error for a module that cannot be tiered."""
    where = repr(path) if path else "the model"
    cure = f". To tier the rest, pass exclude=[{path!r}]" if path else ""
    return UnsupportedError(f"cannot tier {where} ({type(module).__name__}): {reason}{cure}")


def additions(module: nn.Module, base: type) -> str | None:
    """Say what a module adds to the behaviour of `base`, which a replacement would lose."""
    added = [
        name
        for kind in type(module).__mro__
        if kind not in base.__mro__
        for name in vars(kind)
        if name not in _HARMLESS and (name == "__call__" or not name.startswith("__"))
    ]
    if "forward" in vars(module):
        added.append("forward")
    return f"it has its own {', '.join(added)}, which would be lost" if added else None


def describe(module: Any, named: Callable[[str], bool] = lambda name: False) -> list[Member]:
    """Return the module's tables. `named` says if the caller has named one of its tensors."""
    if isinstance(module, quantized.Embedding):
        return [_quantised_member(module)]
    matrices = {
        name: tensor
        for name, tensor in own_tensors(module).items()
        if tensor.dim() == 2 and name not in module._non_persistent_buffers_set
    }
    tables = _looked_up(module, matrices)
    return [_matrix_member(module, name) for name in matrices if name in tables or named(name)]


def is_one_table(matrices: list[Tensor]) -> bool:
    """Whether these are one matrix, or codes and their scales, with the same rows."""
    is_coded = any(exact_format(matrix.dtype) == BYTES for matrix in matrices)
    return len(matrices) == 1 or (is_coded and len({len(matrix) for matrix in matrices}) == 1)


def _looked_up(module: Any, matrices: Mapping[str, Tensor]) -> list[str]:
    """Return the matrices that a module seems to look rows up in."""
    if isinstance(module, torch.jit.ScriptModule):
        kinds = getattr(module, "original_name", "")
    else:
        kinds = " ".join(kind.__name__ for kind in type(module).__mro__)
    if not matrices or isinstance(module, nn.Linear):
        return []
    says_so = hasattr(module, "num_embeddings") or "EmbeddingBag" in kinds
    alone = is_one_table(list(matrices.values()))
    if "weight" in matrices and (says_so or "Embedding" in kinds):
        return list(matrices) if alone else ["weight"]
    # The call may as well be on a child's table.
    alone &= not any(hasattr(child, "num_embeddings") for child in module.modules())
    return list(matrices) if says_so or (alone and _calls_embedding(module)) else []


def _calls_embedding(module: nn.Module) -> bool:
    """Whether its forward names ``F.embedding`` or ``F.embedding_bag``, and not some attribute."""
    code = getattr(module.forward, "__code__", None)
    return any(
        step.opname.startswith("LOAD_")
        and step.argval in ("embedding", "embedding_bag")
        and (step.opname == "LOAD_GLOBAL" or before.argval in ("F", "functional", "torch"))
        for before, step in pairwise(dis.get_instructions(code) if code else ())
    )


def _matrix_member(module: Any, attribute: str) -> Member:
    weight = own_tensors(module)[attribute]
    strides = weight.stride() if weight.layout == torch.strided else None
    member = Member(
        module,
        None,
        MatrixForm(weight.shape[0], weight.shape[1], weight.dtype),
        lambda: {"weight": weight},
        (address(weight), weight.shape, strides, weight.dtype),
        attribute,
        _obstacle(module, attribute, weight),
    )
    if type(module) in _PLAIN and attribute == "weight" and "forward" not in vars(module):
        member.kind, member.padding_idx = _PLAIN[type(module)], module.padding_idx
        member.mode = getattr(module, "mode", "sum")
    return member


def _obstacle(module: nn.Module, attribute: str, weight: Tensor) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return UNKNOWN
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        return "max_norm rewrites rows at each lookup"
    if not (weight.is_cpu or weight.is_meta):
        return f"its {attribute} is on {weight.device}; call tier first, and then move the model"
    if weight.is_quantized or weight.layout != torch.strided:
        return f"its {attribute} is not a plain dense tensor"
    # Training mode alone proves nothing, as every new module is in it: see `refuse_training`.
    if module.training and weight.requires_grad and weight.grad is not None:
        return "it is in training and has a gradient; if that is over, call model.eval()"
    return None


def _quantised_member(module: Any) -> Member:
    pools = isinstance(module, quantized.EmbeddingBag)
    obstacle = additions(module, quantized.EmbeddingBag if pools else quantized.Embedding)
    if pools and module.pruned_weights:
        obstacle = "its rows are pruned"
    # from_float labels 4-bit modules as 8-bit, so only the rows themselves can tell.
    form = QuantisedTensorForm(module.num_embeddings, module.embedding_dim, module.weight().dtype)
    return Member(
        module,
        _modules.TieredQuantisedEmbeddingBag if pools else _modules.TieredQuantisedEmbedding,
        form,  # the mode stays "sum": torch's quantised bag sums, whatever its attribute says
        lambda: {form.KEY: module.weight()},
        module._packed_params,
        obstacle=obstacle,
    )
