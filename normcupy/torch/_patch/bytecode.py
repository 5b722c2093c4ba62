"""Python that a stand-in cannot intercept, and that would act differently on the real value."""

import dis
import functools
import itertools
import types

_UNSUPPORTED = {
    "PUSH_EXC_INFO": "has a `try` or `with` block",
    "STORE_GLOBAL": "sets a global",
    "DELETE_GLOBAL": "deletes a global",
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "has a `match` statement"),
}


@functools.lru_cache(1024)
def obstacle(code: types.CodeType) -> str | None:
    """What keeps a function, or one defined in it, from being traced."""
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname in _UNSUPPORTED:
            return _UNSUPPORTED[instruction.opname]
        if instruction.opname == "IS_OP" and (before.opname, before.argval) != ("LOAD_CONST", None):
            return "compares with `is`"
        if instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars:
            return "sets a variable of an enclosing function"
    nested = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return next(filter(None, map(obstacle, nested)), None)
