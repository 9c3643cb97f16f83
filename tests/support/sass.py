"""Reads sm_90 machine code: its loops, and the ways in which ptxas is known to miscompile wgmma.

The ptxas that Triton bundles has got wgmma code wrong in patterns that our attention uses (triton issues 11366 and
9433). Each check follows one fact along every path through the kernel.
"""

import re
from typing import NamedTuple

_WRITE_NO_REGISTER = (
    *("ST", "RED.", "REDG", "LDGSTS", "UTMA", "UBLKCP", "SYNCS.ARRIVE", "BAR", "DEPBAR", "WARPSYNC", "WARPGROUP"),
    *("BRA", "BSSY", "BSYNC", "CALL", "RET", "EXIT", "NOP"),
)
_WRITE_A_PREDICATE_FIRST = ("SHFL", "LOP3", "ULOP3", "R2UR", "ELECT")
_DESCRIPTOR_HIGH_HALVES = ("0x40000040", "-0x7fffffe0", "-0x3ffffff0")  # for the three swizzles
_MAX_GROUPS = 9  # a wait names at most 7 groups that may stay in flight


class Instruction(NamedTuple):
    address: int
    is_predicated: bool
    opcode: str
    operands: list[str]
    text: str

    @property
    def is_wgmma(self):
        return "GMMA" in self.opcode

    @property
    def target(self):
        return int(re.findall(r"0x[0-9a-f]+", self.text)[-1], 16) if self.opcode.startswith(("BRA", "CALL")) else None

    @property
    def results(self):
        """How many of the operands are written."""
        if self.opcode.startswith(_WRITE_NO_REGISTER):
            return 0
        has_predicate = self.opcode.startswith(_WRITE_A_PREDICATE_FIRST) and re.fullmatch(r"U?P\w+", self.operands[0])
        return 2 if has_predicate else 1

    def written(self, file):
        """The numbers of the registers that it writes in a file, "R" or "UR"."""
        first = self.results and re.fullmatch(rf"{file}(\d+)", self.operands[self.results - 1])
        if not first:
            return set()
        if self.is_wgmma:
            count = int(re.search(r"64x(\d+)", self.opcode)[1]) // 2
        elif re.search(r"\.128|LDSM.*\.4|^HMMA", self.opcode):
            count = 4
        else:
            count = 2 if re.search(r"\.64|WIDE|^CS2R$|LDSM.*\.2", self.opcode) else 1
        return set(range(int(first[1]), int(first[1]) + count))

    def left_operand(self):
        """The registers that hold a wgmma's A, unless that is in shared memory."""
        first = self.is_wgmma and re.fullmatch(r"R(\d+)", self.operands[1])
        return set(range(int(first[1]), int(first[1]) + 4)) if first else set()

    def uniform_reads(self):
        if self.is_wgmma:  # two registers describe A, and two B
            first = int(re.search(r"gdesc\[UR(\d+)", self.text)[1])
            return set(range(first + 2 * bool(self.left_operand()), first + 4))
        read = self.operands[self.results :] if self.written("UR") else self.operands
        return {int(number) for number in re.findall(r"UR(\d+)", ",".join(read))}


def parse(sass):
    code = []
    for address, text in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?)\s*;", sass):
        predicate, opcode, operands = re.match(r"(@!?U?P\w+ )?(\S+)\s*(.*)", text).groups()
        code.append(Instruction(int(address, 16), bool(predicate), opcode, re.split(r",\s*", operands), text))
    return code


def loops(sass):
    """The bodies of the loops that hold a wgmma, shortest first."""
    code = parse(sass)
    backward = [last for last in code if last.opcode.startswith("BRA") and last.target < last.address]
    bodies = [[each for each in code if last.target <= each.address <= last.address] for last in backward]
    # A wait's slow path lies behind the kernel's exit and jumps back, which is no loop.
    real = [body for body in bodies if not any(each.opcode == "EXIT" and not each.is_predicated for each in body)]
    return sorted([body for body in real if any(each.is_wgmma for each in body)], key=len)


def _flow(code, step):
    """Each instruction that can be reached, with the facts that some path brings to it. `step` gives those after it."""
    index_of = {each.address: index for index, each in enumerate(code)}
    facts, pending = {0: set()}, [0]
    while pending:
        index = pending.pop()
        each = code[index]
        is_unconditional = not each.is_predicated and len(each.operands) == 1
        goes_on = index + 1 < len(code) and not (each.opcode.startswith(("BRA", "EXIT", "RET")) and is_unconditional)
        after = step(each, facts[index])
        for successor in [index + 1] * goes_on + ([] if each.target is None else [index_of[each.target]]):
            if successor not in facts or not after <= facts[successor]:
                facts[successor] = after | facts.get(successor, set())
                pending.append(successor)
    return [(code[index], facts[index]) for index in sorted(facts)]


def _unset_uniforms(code):
    for each, written in _flow(code, lambda each, written: written | each.written("UR")):
        if each.uniform_reads() - written:
            yield each, "reads a uniform register that no path has written"


def _spoilt_descriptors(code):
    def step(each, nonzero):
        is_zeroed = each.opcode == "UMOV" and each.operands[1] in ("URZ", "0x0")
        return nonzero - each.written("UR") if is_zeroed else nonzero | each.written("UR")

    for each, nonzero in _flow(code, step):
        if each.opcode == "UIADD3.X" and each.operands[2] in _DESCRIPTOR_HIGH_HALVES:
            base = re.fullmatch(r"UR(\d+)", each.operands[1])
            if base and int(base[1]) in nonzero:
                yield each, "builds a descriptor's high half from a register that may not hold zero"


def _clobbered_operands(code):
    def step(each, in_flight):
        """Facts are a register and the number of groups that have been committed since a wgmma began to read it."""
        if each.opcode.startswith("WARPGROUP.DEPBAR"):
            return {(register, groups) for register, groups in in_flight if groups <= int(each.operands[-1], 16)}
        in_flight = in_flight | {(register, 0) for register in each.left_operand()}
        if each.is_wgmma and "gsb0" in each.text:
            return {(register, min(groups + 1, _MAX_GROUPS)) for register, groups in in_flight}
        return in_flight

    for each, in_flight in _flow(code, step):
        if each.written("R") & {register for register, _ in in_flight}:
            yield each, "overwrites a register that a wgmma in flight still reads"


def miscompiles(sass):
    code = parse(sass)
    checks = (_unset_uniforms, _spoilt_descriptors, _clobbered_operands)
    return [f"{each.address:05x} {each.text}: {fault}" for check in checks for each, fault in check(code)]
