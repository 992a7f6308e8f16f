"""Finds register spills in the main loops of a compiled kernel.

A main loop is the shortest cycle of instructions through a tensor-core MMA. A spill elsewhere, such as in an epilogue or in
a branch that is seldom taken, costs next to nothing.
"""

import re
import subprocess
import sysconfig
import tempfile
from collections import deque
from pathlib import Path

NVDISASM = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin/nvdisasm")
LINE = re.compile(r"^(?:(?P<label>[.\w$]+):|\s+/\*[0-9a-f]+\*/\s+(?P<instruction>[^;]+);)", re.MULTILINE)


def disassemble(binary: bytes) -> tuple[list[str], list[list[int]]]:
    """The instructions, and for each the numbers of those that can follow it."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        listing = subprocess.check_output([NVDISASM, "--print-code", file.name], text=True, stderr=subprocess.DEVNULL)
    instructions: list[str] = []
    labels = {}
    for line in LINE.finditer(listing):
        if line["label"]:
            labels[line["label"]] = len(instructions)
        else:
            instructions.append(line["instruction"].split("(*")[0].strip())
    successors = []
    for number, instruction in enumerate(instructions):
        # ptxas writes some jumps as calls of a local label.
        jump = re.search(r"\b(?:BRA|CALL)\b.*`\((\.L.+)\)", instruction)
        always_leaves = re.match(r"EXIT|RET|BRA(\.U)? `", instruction) or number + 1 == len(instructions)
        successors.append(([labels[jump[1]]] if jump else []) + ([] if always_leaves else [number + 1]))
    return instructions, successors


def shortest_cycle(start: int, successors: list[list[int]]) -> list[int]:
    """The instructions of the shortest way from `start` back to itself, if there is one."""
    previous: dict[int, int] = {}
    queue = deque([start])
    while queue and start not in previous:
        here = queue.popleft()
        for following in successors[here]:
            if following not in previous:
                previous[following] = here
                queue.append(following)
    cycle = [start] if start in previous else []
    while cycle and previous[cycle[-1]] != start:
        cycle.append(previous[cycle[-1]])
    return cycle


def spills_in_main_loops(binary: bytes) -> list[str]:
    instructions, successors = disassemble(binary)
    # In a kernel with wgmma, an mma.sync belongs to the epilogue.
    mma = r"\b[HIQ]GMMA\b" if any("GMMA" in instruction for instruction in instructions) else r"\b[HIQ]MMA\b"
    in_loops: set[int] = set()
    for number, instruction in enumerate(instructions):
        if re.search(mma, instruction) and number not in in_loops:
            in_loops.update(shortest_cycle(number, successors))
    return [instructions[number] for number in sorted(in_loops) if re.search(r"\b(LDL|STL)\b", instructions[number])]
