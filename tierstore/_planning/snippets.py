"""A setting as Python source and as a command, ready to paste."""

import dataclasses
import json
import keyword
import shlex
from collections.abc import Iterator, Mapping

from tierstore._base.shapes import table_shape
from tierstore._base.sizes import GIB, KIB, MIB
from tierstore._planning.contenders import Contender
from tierstore._planning.scenario import Scenario
from tierstore.hardware import Curve, Flash

_STORE_BUDGET_BYTES = 256 * MIB


def store_call(scenario: Scenario, contender: Contender) -> str:
    """Return the call for arrays. It reads the caller's ``weights``, by the table's name."""
    tables = [
        f"{_text(name)}: tierstore.Table(weights[{_text(name)}], dtype={_text(shape.dtype)}, "
        f"page_rows={shape.page_rows}),"
        for name, shape in scenario.shapes.items()
    ]
    arguments = ["{", *_indented(tables), "},", *_options(scenario, contender)]
    return "\n".join(["import tierstore\n", "store = tierstore.Store(", *_indented(arguments), ")"])


def torch_call(scenario: Scenario, contender: Contender) -> str:
    """Return the call for the caller's ``model``.

    A log's columns are not the model's module paths, so tables are named only where they differ.
    """
    arguments, shapes = ["model.eval(),"], scenario.shapes
    if any(shape.dtype != "fp32" for shape in shapes.values()):
        arguments.append(f"dtype={_by_table({n: _text(s.dtype) for n, s in shapes.items()})},")
    defaults = {name: table_shape(s.rows, s.dim, s.dtype) for name, s in shapes.items()}
    if shapes != dataclasses.replace(scenario, memory_shapes=defaults).shapes:
        arguments.append(
            f"page_rows={_by_table({n: str(s.page_rows) for n, s in shapes.items()})},"
        )
    arguments += _options(scenario, contender)
    call = ["store = tierstore.torch.tier(", *_indented(arguments), ")"]
    return "\n".join(["import tierstore.torch\n", *call])


def share_command(scenario: Scenario, contender: Contender) -> str:
    """Return the command for the caller's ``model.tierstore``, which a drive is read from."""
    flags = _flags(scenario, contender, "node:NODE")
    return shlex.join(["tierstore", "share", "model.tierstore", "--name", "model", *flags])


def replay_flags(scenario: Scenario, contender: Contender) -> str:
    """Return the flags with which ``tierstore replay`` tries the setting."""
    flags, page_rows = _flags(scenario, contender, "emulated"), scenario.settings.page_rows
    return shlex.join([*flags, *(["--page-rows", str(page_rows)] if page_rows else [])])


def _flags(scenario: Scenario, contender: Contender, memory_place: str) -> list[str]:
    first, *slower = scenario.profile.tiers
    if not slower:
        return ["--tier", first.name]
    flags = ["--tier", f"{first.name}={_exact_size(scenario.capacities_bytes[0] or 0)}"]
    for tier, capacity in _slower_tiers(scenario):
        size = "" if capacity is None else f"{_exact_size(capacity)},"
        place = "direct" if isinstance(tier, Flash) else memory_place
        flags += ["--tier", f"{tier.name}={size}{place}"]
    return [*flags, "--policy", contender.name]


def _slower_tiers(scenario: Scenario) -> Iterator[tuple[Curve, int | None]]:
    """Yield each tier after the first, and its capacity unless that is no limit."""
    for tier, size in zip(scenario.profile.tiers[1:], scenario.capacities_bytes[1:], strict=True):
        yield tier, None if size is None or size >= scenario.total_bytes else size


def _exact_size(size_bytes: int) -> str:
    """Return the shortest text that `parse_size` reads as exactly this size."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size_bytes and size_bytes % unit == 0:
            return f"{size_bytes // unit}{name}"
    return f"{size_bytes}B"


def _options(scenario: Scenario, contender: Contender) -> list[str]:
    """Return the arguments that both calls take. A node is read from the caller's ``nodes``.

    None is guessed, since a wrong one would quietly be DRAM under another name.
    """
    first, *slower = scenario.profile.tiers
    if not slower:
        return [f"tiers=[tierstore.Tier({_text(first.name)})],"]
    tiers = [f"tierstore.Tier({_text(first.name)}, {_size(scenario.capacities_bytes[0] or 0)}),"]
    for tier, capacity in _slower_tiers(scenario):
        name = _text(tier.name)
        size = "" if capacity is None else f" {_size(capacity)},"
        if isinstance(tier, Flash):
            tiers.append(f'tierstore.Tier({name},{size} path="."),  # a folder on the drive')
        else:
            tiers.append(f"tierstore.Tier({name},{size} node=nodes[{name}]),")
    options = ["tiers=[", *_indented(tiers), "],", f"policy={_policy(contender)},"]
    if scenario.budget_bytes != _STORE_BUDGET_BYTES:
        options.append(f"migration_budget={_size(scenario.budget_bytes)},")
    return options


def _by_table(sources: Mapping[str, str]) -> str:
    if len(set(sources.values())) == 1:
        return next(iter(sources.values()))
    return "{" + ", ".join(f"{_text(name)}: {source}" for name, source in sources.items()) + "}"


def _policy(contender: Contender) -> str:
    if not contender.options:
        return _text(contender.name)
    options = (
        f"{name}={value!r}"
        if name.isidentifier() and not keyword.iskeyword(name)
        else f"**{ {name: value}!r}"
        for name, value in contender.options.items()
    )
    return f"tierstore.policies.make_policy({_text(contender.name)}, {', '.join(options)})"


def _size(size_bytes: int) -> str:
    text = _exact_size(size_bytes)
    return f"{size_bytes:_}" if text[:-1].isdigit() else _text(text)


def _text(text: str) -> str:
    """Return a string literal that is safe to show: it holds no control character."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]
