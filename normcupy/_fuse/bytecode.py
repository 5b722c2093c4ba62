"""What a function's code can read from outside, found without running it."""

import collections
import dis
import enum
import functools
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

# Code that uses one of these could tell a symbol from a number with no error to show it.
_INSPECTING = {"isinstance", "type", "hasattr", "getattr", "__class__", "isscalar"}
_INSPECTING |= {"PUSH_EXC_INFO", "MATCH_CLASS"}
# Code that uses one of these may write outside. It could keep a symbol, and must run only once.
_WRITING = {"STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
_WRITING |= {"setattr", "setdefault", "update", "insert", "pop", "popitem", "remove", "reverse"}
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_KINDS = {
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD"), "attribute"),
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), "constant"),
    **dict.fromkeys(("PRECALL", "CALL"), "call"),
}
APPENDING = ("append", "appendleft", "extend")
_UPDATE = ["COPY", "COPY", "item"]  # This follows the key in `counts["calls"] += 1`.


class Taking(enum.Enum):
    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    ITEM_AT_VARIABLE = enum.auto()  # Its key is the name of a local or an outer variable.
    GET = enum.auto()  # a call of `.get` with a constant key


_TAKINGS = {"constant": Taking.ITEM, "variable": Taking.ITEM_AT_VARIABLE}


class Access(NamedTuple):
    taking: Taking
    key: Any


class Path(NamedTuple):
    """A variable, and the attributes and items that the code takes of it straight away."""

    is_global: bool
    name: str
    accesses: tuple[Access, ...]
    place: tuple[types.CodeType, int | None]  # the code that holds it, and its line
    gets_an_item: bool = False  # whether the code assigns to an item of it
    only_writes: bool = False  # as in `a[k] += 1` and `a[k].append(1)`
    is_indexed: bool = False  # whether the code takes an item of it


class Summary(NamedTuple):
    """What a code object uses, including the functions and comprehensions inside it."""

    paths: list[Path]
    stores: list[Path]  # the globals and outer variables that it assigns to
    names: set[str]  # of globals and attributes
    assigned: set[str]  # the names of all the variables that it assigns to
    imports: list[str]
    literals: list[Any]
    inspects: bool
    writes: bool


def _accesses(instructions: Sequence[dis.Instruction], at: int) -> Iterator[Access]:
    """Gives the attributes and items that the instructions from `at` on read or assign to. A jump's
    target ends the path, since another value may be on the stack there."""
    while True:
        ahead = instructions[at : at + 4]
        ahead = [*itertools.takewhile(lambda each: not each.is_jump_target, ahead)]
        ops = [*map(_kind_of, ahead)]
        if ops[:1] == ["attribute"]:
            name, at = ahead[0].argval, at + 1
            is_called = ahead[0].opname == "LOAD_METHOD" or "NULL|self" in ahead[0].argrepr
            if (
                name == "get"
                and is_called
                and ops[1:2] == ["constant"]
                and _is_whole_argument(ops[2:])
            ):
                yield Access(Taking.GET, ahead[1].argval)
                return
            yield Access(Taking.ATTRIBUTE, name)
        elif ops[:2] in (["constant", "item"], ["variable", "item"]):
            yield Access(_TAKINGS[ops[0]], ahead[0].argval)
            at += 2
        else:
            if ops[:1] == ["STORE_ATTR"] or ops[:2] == ["COPY", "attribute"]:
                if ops[0] != "COPY" or ahead[0].arg == 1:
                    yield Access(Taking.ATTRIBUTE, ahead[ops[0] == "COPY"].argval)
            elif ops[:1] == ["constant"] and (ops[1:2] == ["STORE_SUBSCR"] or ops[1:] == _UPDATE):
                yield Access(Taking.ITEM, ahead[0].argval)
            return


def _is_whole_argument(following: list[str]) -> bool:
    """Whether the instructions after a constant show it to be all of a call's first argument."""
    return following[:1] == ["call"] or following in (["constant", "call"], ["variable", "call"])


def _kind_of(instruction: dis.Instruction) -> str:
    op = instruction.opname
    if op == "BINARY_SUBSCR" or (op, instruction.argrepr) == ("BINARY_OP", "[]"):
        return "item"
    if op in ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF"):
        return "variable"
    return _KINDS.get(op, op)


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    where = instruction.positions
    return (where.lineno, where.col_offset) if where else (None, None)


def _uses(chain: Sequence[dis.Instruction]) -> tuple[bool, bool, bool]:
    """Gives a path's last three fields, from the instructions whose source starts where it does."""
    ops = [each.opname for each in chain]
    names = [each.argval for each in chain if _kind_of(each) == "attribute"]
    assigns, calls = "STORE_SUBSCR" in ops, sum(op.startswith("CALL") for op in ops)
    appends = calls == 1 and any(name in APPENDING for name in names[-1:])
    is_indexed = "item" in map(_kind_of, chain)
    return assigns or "setdefault" in names, appends or (assigns and not calls), is_indexed


def _paths(code: types.CodeType, instructions: Sequence[dis.Instruction]) -> Iterator[Path]:
    chains = collections.defaultdict(list)
    for each in instructions:
        chains[_start(each)].append(each)
    uses = {start: _uses(chain) for start, chain in chains.items() if None not in start}
    for position, each in enumerate(instructions):
        is_global, op = each.opname in _GLOBAL_LOADS, each.opname
        if is_global or "LOAD_FAST" in op or (op.startswith("LOAD_") and op.endswith("DEREF")):
            place = code, _start(each)[0]
            *others, last = _variables(each)
            yield from (Path(False, name, (), place) for name in others)
            accesses = tuple(_accesses(instructions, position + 1))
            yield Path(is_global, last, accesses, place, *uses.get(_start(each), ()))


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """Since Python 3.13, one instruction may name two variables."""
    names = instruction.argval
    return names if isinstance(names, tuple) else (names,)


def _flattened(constants: tuple[Any, ...]) -> Iterator[Any]:
    for each in constants:
        yield from _flattened(each) if isinstance(each, tuple) else [each]


def summary_of(code: types.CodeType) -> Summary:
    """Gives the code's cached summary. Two code objects may be equal and still hold different
    objects, so the key has the id."""
    return _summary_of(code, id(code))


@functools.lru_cache(512)
def _summary_of(code: types.CodeType, _: int) -> Summary:
    instructions = [*dis.get_instructions(code)]
    inner = [summary_of(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    names = set(code.co_names).union(*(each.names for each in inner))
    used = names.union(each.opname for each in instructions)
    stored = [each for each in instructions if each.opname.startswith("STORE_")]
    stores = [
        Path(each.opname == "STORE_GLOBAL", each.argval, (), (code, None))
        for each in stored
        if each.opname == "STORE_GLOBAL"
        or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
    ]
    assigned = {name for each in stored if each.opname != "STORE_ATTR" for name in _variables(each)}
    imports = [each.argval for each in instructions if each.opname == "IMPORT_NAME"]
    small_ints = [each.argval for each in instructions if each.opname == "LOAD_SMALL_INT"]
    return Summary(
        [*_paths(code, instructions), *(path for each in inner for path in each.paths)],
        [*stores, *(path for each in inner for path in each.stores)],
        names | ({"__match_args__"} if "MATCH_CLASS" in used else set()),
        assigned.union(*(each.assigned for each in inner)),
        [*imports, *(name for each in inner for name in each.imports)],
        [*_flattened(code.co_consts), *small_ints, *(n for each in inner for n in each.literals)],
        bool(used & _INSPECTING) or any(each.inspects for each in inner),
        bool(used & _WRITING or stores) or any(each.writes for each in inner),
    )
