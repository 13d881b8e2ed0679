"""``tierstore doctor``: what this machine has, and what the kernel uses."""

from typing import Annotated

import typer

from tierstore._base.sizes import format_size
from tierstore._calibration.diagnosis import Diagnosis, Machine, diagnose
from tierstore._cli.output import JsonFlag, print_json, print_table, print_text
from tierstore._memory.backing import memory_kinds
from tierstore._memory.topology import Node


def command(
    dtype: Annotated[str, typer.Option(help="Row format of the kernel to inspect.")] = "fp32",
    dim: Annotated[int, typer.Option(help="Row dimension of the kernel to inspect.")] = 128,
    json: JsonFlag = False,
) -> None:
    """Show this machine's nodes and devices, what the kernel uses, and the tiers to ask for."""
    diagnosis = diagnose(dtype, dim)
    if json:
        print_json({"schema_version": 1, **vars(diagnosis)})
    else:
        _print_machine(diagnosis.machine)
        _print_store(diagnosis)


def _print_machine(machine: Machine) -> None:
    if machine.nodes:
        headers = "node", "kind", "CPUs", "memory", "available", "claimed ns", "claimed GB/s"
        print_table(headers, map(_node_cells, machine.nodes), text_columns=2)
    else:
        print_text("No NUMA nodes.")
    print_text()
    if machine.devices:
        rows = [
            (each.path, each.driver or "none", format_size(each.size_bytes), each.target_node)
            for each in machine.devices
        ]
        print_table(("device", "driver", "size", "node"), rows, text_columns=2)
        print_text()
    quota = "" if machine.cpu_quota is None else f", a quota of {machine.cpu_quota:g}"
    memory = "unknown" if machine.available_bytes is None else format_size(machine.available_bytes)
    calls = {"mbind": machine.mbind, "move_pages": machine.move_pages}
    _field("CPUs", f"{len(machine.cpus)} allowed{quota}; default threads={machine.default_threads}")
    _field("Available", memory)
    _field("NUMA calls", ", ".join(f"{c} {'works' if ok else 'fails'}" for c, ok in calls.items()))


def _print_store(diagnosis: Diagnosis) -> None:
    kernel, mode = diagnosis.kernel, diagnosis.machine.huge_page_mode or "not supported"
    shares = ", ".join(
        f"{share:.0%} of {name}" for name, share in diagnosis.huge_page_share.items()
    )
    width = f"{kernel['vector_bits']}-bit vectors" if kernel["vector_bits"] > 32 else "no vectors"
    _field("Huge pages", f"{mode}; measured in a small store: {shares or 'nothing'}")
    _field("Kernel", f"{kernel['dtype']} x {kernel['dim']} for {kernel['cpu']}: {width}")
    _field("Instructions", " ".join(kernel["instructions"]))
    _field("Flash reads", diagnosis.flash_engine or "not possible")
    print_text()
    for problem in diagnosis.problems:
        print_text(problem.problem, style="yellow")
        print_text(f"  {problem.cure}")
    if not diagnosis.problems:
        print_text("No problems found.")
    print_text()
    if "path=" in diagnosis.tiers:
        print_text("No slower memory is usable, so the slower tier is flash. Set path to a folder")
        print_text("on your fastest drive, or write in_place=True for tables that are in files.")
    else:
        print_text("For tables that these tiers cannot hold, add ts.Tier('flash', path=FOLDER).")
    for option, kind in memory_kinds().items():
        if kind.caution and f"{option}=" in diagnosis.tiers:
            print_text(kind.caution)
    print_text(f"tiers={diagnosis.tiers}", style="bold")


def _node_cells(node: Node) -> tuple[object, ...]:
    kind = "CPUs and memory" if node.cpus else "memory only"
    bandwidth = node.read_bytes_per_second
    return (
        node.id,
        (kind if node.total_bytes else "no memory") + ("" if node.allowed else ", not allowed"),
        len(node.cpus),
        format_size(node.total_bytes),
        format_size(node.available_bytes),
        node.read_latency_ns or "-",
        f"{bandwidth / 1e9:.0f}" if bandwidth else "-",
    )


def _field(label: str, value: str) -> None:
    print_text(f"{label:<14}{value}")
