"""Values for non-persistent buffers, which the meta device drops and no checkpoint holds."""

import copy

import torch
from torch import Tensor, nn


def recomputed(model: nn.Module, key: str) -> Tensor | None:
    """Return the value that the model's own initialiser gives a buffer, if it gives one.

    That is ``_init_weights(module)`` of the nearest module around it that has one, as in
    ``transformers``, or else the ``reset_parameters()`` of its own module, as FSDP expects.
    """
    *steps, name = key.split(".")
    chain = [model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps) + 1)]
    module = chain[-1]
    initialisers = [m._init_weights for m in reversed(chain) if hasattr(m, "_init_weights")][:1]
    if hasattr(module, "reset_parameters"):
        initialisers.append(type(module).reset_parameters)
    for initialise in initialisers:
        # It has set every element, and not at random, if it ends alike from two different starts.
        shells = [_shell(module, fill) for fill in (0, 1)]
        with torch.no_grad(), torch.device("cpu"):
            for shell in shells:
                initialise(shell)
        first, second = (shell._buffers[name] for shell in shells)
        if first.is_cpu and torch.equal(first, second):
            return first.to(module._buffers[name].dtype)
    return None


def _shell(module: nn.Module, fill: int) -> nn.Module:
    """Return a copy that an initialiser may write to. Only its non-persistent buffers are real."""
    shell = copy.copy(module)
    parameters = {
        name: None if p is None else nn.Parameter(p.detach().to("meta"), p.requires_grad)
        for name, p in module._parameters.items()
    }
    for name, parameter in parameters.items():
        if parameter is not None:  # transformers notes there that it is not to be initialised
            vars(parameter).update(vars(module._parameters[name]))
    buffers = {n: None if b is None else b.detach().to("meta") for n, b in module._buffers.items()}
    for name in module._non_persistent_buffers_set:
        if (buffer := buffers.get(name)) is not None:
            buffers[name] = torch.full(buffer.shape, fill, dtype=buffer.dtype, device="cpu")
    vars(shell).update(
        _parameters=parameters,
        _buffers=buffers,
        _non_persistent_buffers_set=set(module._non_persistent_buffers_set),
        _modules={n: None if m is None else _shell(m, fill) for n, m in module._modules.items()},
    )
    return shell
