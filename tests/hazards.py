"""Finds compiled sm_90 code that writes to a register which an asynchronous product is still reading.

A `wgmma` may take its left operand from four registers, and reads them until a later wait. Before release 13.3,
ptxas could reuse them too early in a pipelined loop (Triton's issue 9433).
"""

import re

INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\d+ )?(.*?)\s*;")


def loops(listing):
    """The instructions of each loop in nvdisasm's listing."""
    code, labels = [], {}
    for line in listing.splitlines():
        if line.startswith(".L_"):
            labels[line.rstrip(":")] = len(code)
        elif found := INSTRUCTION.match(line):
            code.append(found[1])
            target = re.search(r"BRA .*\((\.L_\w+)\)", found[1])
            if target and target[1] in labels:
                yield code[labels[target[1]] :]


def written_registers(instruction):
    found = re.match(r"(\S+) R(\d+)", instruction)
    if not found or found[1].startswith(("ST", "LDGSTS")):
        return set()
    suffixes = set(found[1].split("."))
    count = 4 if suffixes & {"128", "4"} else 2 if suffixes & {"64", "WIDE", "2"} else 1
    return set(range(int(found[2]), int(found[2]) + count))


def hazards(listing):
    """The instructions that overwrite an operand in flight."""
    found = set()
    for loop in loops(listing):
        committed, open_group = [], set()  # of operand registers
        for instruction in loop + loop:  # a product may be in flight across the loop's end
            if instruction.startswith("HGMMA"):
                if operand := re.match(r"\S+ R\d+, R(\d+)", instruction):
                    open_group |= set(range(int(operand[1]), int(operand[1]) + 4))
                if "gsb0" in instruction:
                    committed.append(open_group)
                    open_group = set()
            elif wait := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", instruction):
                del committed[: max(len(committed) - int(wait[1]), 0)]
            elif written_registers(instruction) & open_group.union(*committed):
                found.add(instruction)
    return sorted(found)
