"""The instructions of some code that can read or change state, alike for every Python version."""

import dis
import functools
import itertools
from types import CodeType
from typing import NamedTuple


class Instruction(NamedTuple):
    action: str  # the method of Observer that deals with it
    first: int  # the depth on the stack of its first operand, and so of its result
    width: int  # the number of operands
    argument: int
    name: str  # of a variable, attribute or operator
    following: int  # the offset of the next instruction
    is_discarded: bool  # whether nothing looks at its result
    is_in_message: bool  # whether its statement keeps no result, as when it logs or raises
    is_augmented: bool  # whether it loads or stores the target of an assignment such as +=
    raises_if: bool | None  # the outcome of a branch that can only lead to a raise


# By action and number of operands.
_NAMES = {
    ("load_global", 0): "LOAD_GLOBAL LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS",
    ("store_global", 1): "STORE_GLOBAL",
    ("store_global", 0): "DELETE_GLOBAL",
    ("load_cell", 0): "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF",
    ("store_cell", 1): "STORE_DEREF",
    ("store_cell", 0): "DELETE_DEREF",
    ("load_attribute", 1): "LOAD_ATTR LOAD_METHOD IMPORT_FROM",
    ("load_inherited", 3): "LOAD_SUPER_ATTR",
    ("store_attribute", 2): "STORE_ATTR",
    ("store_attribute", 1): "DELETE_ATTR",
    ("load_item", 2): "BINARY_SUBSCR",
    ("store_item", 3): "STORE_SUBSCR",
    ("store_item", 2): "DELETE_SUBSCR",
    ("store_slice", 4): "STORE_SLICE",
    ("contains", 2): "CONTAINS_OP",
    ("same", 2): "IS_OP",
    ("operate", 1): "UNARY_POSITIVE UNARY_NEGATIVE UNARY_INVERT INTRINSIC_UNARY_POSITIVE",
    ("operate", 2): "BINARY_OP COMPARE_OP",
    ("operate", 3): "BINARY_SLICE",
    ("unpack", 1): """GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND SET_UPDATE
        DICT_UPDATE DICT_MERGE GET_LEN""",
    ("unpack", 2): "MATCH_KEYS",
    ("match_class", 3): "MATCH_CLASS",
    ("test", 1): """TO_BOOL UNARY_NOT JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP POP_JUMP_IF_FALSE
        POP_JUMP_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_TRUE
        POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE""",
    ("format", 1): "FORMAT_SIMPLE CONVERT_VALUE",
    ("format", 2): "FORMAT_WITH_SPEC",
    ("hand_over", 1): "RETURN_VALUE YIELD_VALUE",
    ("handle", 1): "PUSH_EXC_INFO",
    ("make_function", 1): "MAKE_FUNCTION",
}
_ACTIONS = {name: action for action, names in _NAMES.items() for name in names.split()}
_CALL = "PRECALL" if "PRECALL" in dis.opmap else "CALL"  # the first to find a call's operands
_JUMPS = frozenset(dis.hasjrel)
_ENDS = frozenset(
    ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
) | {"JUMP_BACKWARD_NO_INTERRUPT"}


def _effect(each: dis.Instruction, jump: bool = False) -> int:
    if each.opname == "RETURN_GENERATOR":
        return 1  # what is sent in, which older versions do not count
    return dis.stack_effect(each.opcode, each.arg, jump=jump)


def stack_depths(code: CodeType, listed: list[dis.Instruction]) -> dict[int, int]:
    """How deep the stack is before each instruction that can be reached, by offset."""
    positions = {each.offset: position for position, each in enumerate(listed)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    pending = [(0, 0), *((each.target, each.depth + each.lasti + 1) for each in handlers)]
    depths: dict[int, int] = {}
    while pending:
        start, depth = pending.pop()
        for each in itertools.islice(listed, positions[start], None):
            if each.offset in depths:
                break
            depths[each.offset] = depth
            if each.opcode in _JUMPS:
                pending.append((each.argval, depth + _effect(each, jump=True)))
            if each.opname in _ENDS:
                break
            depth += _effect(each)
    return depths


def _action(each: dis.Instruction) -> tuple[str, int] | None:
    if each.opname in (_CALL, "CALL_KW"):
        return "call", 1 - _effect(each) + (each.opname == "PRECALL")
    if each.opname == "CALL_FUNCTION_EX":
        return "call_unpacked", 1 - _effect(each)
    if each.opname == "FORMAT_VALUE":
        return "format", 1 - _effect(each)
    if each.opname == "BINARY_OP" and each.argrepr == "[]":
        return "load_item", 2
    return _ACTIONS.get(each.argrepr if each.opname == "CALL_INTRINSIC_1" else each.opname)


def _augmented_targets(listed: list[dis.Instruction]) -> set[dis.Positions]:
    """The spans of the source that assignments such as += both load and store."""
    plain = [each for each in listed if each.opname not in ("SWAP", "EXTENDED_ARG")]
    return {
        store.positions
        for operator, store in itertools.pairwise(plain)
        if operator.opname == "BINARY_OP" and operator.argrepr.endswith("=")
        if store.positions and store.positions.col_offset is not None
    }


def _keeps_no_result(listed: list[dis.Instruction], position: int) -> bool:
    ends = ("POP_", "RAISE", "STORE", "RETURN", "YIELD", "JUMP")
    names = (listed[later].opname for later in range(position, len(listed)))
    return next((name for name in names if name.startswith(ends)), "") in (
        "POP_TOP",
        "RAISE_VARARGS",
    )


def _only_raises(listed: list[dis.Instruction], offset: int) -> bool:
    """Whether every way on from here ends in a raise, and has no loop."""
    reached = {offset}
    for each, following in zip(listed, [*listed[1:], listed[-1]], strict=True):
        if each.offset not in reached or each.opname == "RAISE_VARARGS":
            continue
        if each.opname.startswith(("RETURN", "YIELD", "RERAISE")) or "BACKWARD" in each.opname:
            return False
        reached.update([each.argval] * (each.opcode in _JUMPS))
        reached.update([following.offset] * (each.opname not in _ENDS))
    return True


def _raises_if(listed: list[dis.Instruction], position: int) -> bool | None:
    rest = (each for each in listed[position:] if each.opname not in ("TO_BOOL", "EXTENDED_ARG"))
    if not (branch := next(rest)).opname.startswith("POP_JUMP"):
        return None
    jumps_if = branch.opname.endswith("TRUE")
    sides = (jumps_if, branch.argval), (not jumps_if, next(rest).offset)
    return next((outcome for outcome, offset in sides if _only_raises(listed, offset)), None)


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> dict[int, Instruction]:
    """By offset."""
    listed = list(dis.get_instructions(code))
    depths, found = stack_depths(code, listed), {}
    targets = _augmented_targets(listed)
    raises = any(each.opname == "RAISE_VARARGS" for each in listed)
    start = None  # an instruction is reported at its first prefix
    for position, each in enumerate(listed):
        start = each.offset if start is None else start
        if each.opname == "EXTENDED_ARG":
            continue
        if each.offset in depths and (action := _action(each)):
            rest = listed[position + 1 : position + 5]
            if each.opname == "PRECALL":
                rest = rest[[later.opname for later in rest].index("CALL") + 1 :]
            found[start] = Instruction(
                action[0],
                depths[each.offset] - action[1],
                action[1],
                each.arg or 0,
                each.argval if isinstance(each.argval, str) else each.argrepr,
                rest[0].offset if rest else -1,
                bool(rest) and rest[0].opname == "POP_TOP",
                action[0] in ("format", "call") and _keeps_no_result(listed, position),
                each.positions in targets,
                _raises_if(listed, position) if raises and action[0] == "test" else None,
            )
        start = None
    return found
