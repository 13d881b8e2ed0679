"""A setting as Python source, ready to paste."""

import json
import keyword
from collections.abc import Mapping

from tierstore._base.shapes import table_shape
from tierstore._base.sizes import GIB, KIB, MIB
from tierstore._planning.contenders import Contender
from tierstore._planning.scenario import Scenario
from tierstore.hardware import Flash

_STORE_BUDGET_BYTES = 256 * MIB


def store_call(scenario: Scenario, contender: Contender, dram_bytes: int) -> str:
    """Return the call for arrays. It reads the caller's ``weights``, by the table's name."""
    tables = [
        f"{_text(name)}: tierstore.Table(weights[{_text(name)}], dtype={_text(shape.dtype)}, "
        f"page_rows={shape.page_rows}),"
        for name, shape in scenario.shapes.items()
    ]
    arguments = ["{", *_indented(tables), "},", *_options(scenario, contender, dram_bytes)]
    return "\n".join(["import tierstore\n", "store = tierstore.Store(", *_indented(arguments), ")"])


def torch_call(scenario: Scenario, contender: Contender, dram_bytes: int) -> str:
    """Return the call for the caller's ``model``.

    A log's columns are not the model's module paths, so tables are named only where they differ.
    """
    arguments, shapes = ["model.eval(),"], scenario.shapes
    if any(shape.dtype != "fp32" for shape in shapes.values()):
        arguments.append(f"dtype={_by_table({n: _text(s.dtype) for n, s in shapes.items()})},")
    if any(
        shape != table_shape(shape.rows, shape.dim, shape.dtype, None) for shape in shapes.values()
    ):
        arguments.append(
            f"page_rows={_by_table({n: str(s.page_rows) for n, s in shapes.items()})},"
        )
    arguments += _options(scenario, contender, dram_bytes)
    call = ["store = tierstore.torch.tier(", *_indented(arguments), ")"]
    return "\n".join(["import tierstore.torch\n", *call])


def exact_size(size_bytes: int) -> str:
    """Return the shortest text that `parse_size` reads as exactly this size."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size_bytes and size_bytes % unit == 0:
            return f"{size_bytes // unit}{name}"
    return str(size_bytes)


def _options(scenario: Scenario, contender: Contender, dram_bytes: int) -> list[str]:
    """Return the arguments that both calls take. A node is read from the caller's ``nodes``.

    None is guessed, since a wrong one would quietly be DRAM under another name.
    """
    first, *slower = scenario.profile.tiers
    if not slower:
        return [f"tiers=[tierstore.Tier({_text(first.name)})],"]
    tiers = [f"tierstore.Tier({_text(first.name)}, {_size(dram_bytes)}),"]
    for tier, capacity in zip(slower, scenario.capacities_bytes[1:], strict=True):
        name = _text(tier.name)
        size = (
            "" if capacity is None or capacity >= scenario.total_bytes else f" {_size(capacity)},"
        )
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
    text = exact_size(size_bytes)
    return f"{size_bytes:_}" if text.isdigit() else _text(text)


def _text(text: str) -> str:
    """Return a string literal that is safe to show: it holds no control character."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]
