"""Telling a model's check of its input, such as an `assert`, from a branch.

A value that only decides whether the model raises an error cannot change any output.
"""

import dis
from itertools import dropwhile
from types import CodeType, FrameType

from robust_transfer.nn.capture.watching import Watcher, is_users

_KEEPS_A_VALUE = ("STORE", "DELETE", "RETURN", "YIELD", "SEND", "FOR_ITER", "JUMP_BACKWARD")


def only_decides_to_raise(frame: FrameType | None) -> bool:
    """Whether the model's innermost code is in the test of `assert` or of `if ...: raise`."""
    own: list[FrameType] = []
    while frame and frame.f_code is not Watcher.watch.__code__:
        own += [frame] if is_users(frame.f_code.co_filename) else []
        frame = frame.f_back
    # Under a `try` the error could be caught, which would make the check a branch.
    caught = any(map(_may_catch, own))
    return bool(own) and not caught and _raises_or_goes_on(own[0].f_code, own[0].f_lasti)


def _may_catch(frame: FrameType) -> bool:
    handled = vars(dis.Bytecode(frame.f_code))["exception_entries"]
    return any(entry.start <= frame.f_lasti < entry.end for entry in handled)


def _raises_or_goes_on(code: CodeType, start: int) -> bool:
    """Whether every path from `start` raises or reaches one same place, and keeps nothing."""
    targets, previous = set[int](), ""
    steps = list(dis.get_instructions(code))
    start = max(step.offset for step in steps if step.offset <= start)
    for step in dropwhile(lambda step: step.offset < start, steps):
        if step.opname == "RAISE_VARARGS":
            exits = {target for target in targets if not start < target <= step.offset}
            return len(exits) == 1
        ends_a_statement = step.opname == "POP_TOP" and "JUMP" not in previous
        if ends_a_statement or step.opname.startswith(_KEEPS_A_VALUE):
            return False
        if step.opcode in dis.hasjrel:
            targets.add(step.argval)
        previous = step.opname
    return False
