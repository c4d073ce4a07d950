"""Makes a failing program smaller for as long as it fails in the same way."""

from dataclasses import replace

from .accuracy import Rejected, trace_of
from .program import Input, Mode


def shrink(program, still_fails):
    while smaller := next((each for each in _candidates(program) if _is_valid(each) and still_fails(each)), None):
        program = smaller
    return program


def _is_valid(program):
    try:
        for growth in program.mode.growths:
            trace_of(program, growth)
    except Rejected:
        return False
    return True


def _candidates(program):
    """The boldest first, since each costs a compilation."""
    if program.mode != Mode():
        yield replace(program, mode=Mode())
    values = trace_of(program, 0).values
    for position, statement in reversed(list(enumerate(program.statements))):
        others = program.statements[:position] + program.statements[position + 1 :]
        if any(statement.name in other.operands for other in others):
            value = values[statement.name]
            order = tuple(sorted(range(value.dim()), key=lambda dim: -value.stride(dim)))
            stand_in = Input(statement.name, tuple(value.shape), value.dtype, position, order)
            yield _without_unused(replace(program, statements=others, inputs=(*program.inputs, stand_in)))
        else:
            kept = tuple(name for name in program.outputs if name != statement.name)
            computed = tuple(other.name for other in others if other.name in statement.operands)
            yield _without_unused(replace(program, statements=others, outputs=tuple(dict.fromkeys(kept + computed))))
    for position in range(len(program.outputs)) if len(program.outputs) > 1 else ():
        yield replace(program, outputs=program.outputs[:position] + program.outputs[position + 1 :])


def _without_unused(program):
    used = {*program.outputs, *(name for each in program.statements for name in each.operands)}
    aliases = tuple(alias for alias in program.aliases if alias.name in used)
    used.update(name for alias in aliases for name in alias.operands)
    return replace(program, aliases=aliases, inputs=tuple(each for each in program.inputs if each.name in used))
