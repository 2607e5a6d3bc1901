"""`jax.jit` that notices when something that its functions read from outside has changed.

Tracing at every call would show that, but takes longer than most predictions. So a walk over the
Python objects that the functions can reach shows that nothing has changed, and only where it cannot
is the program traced again. It is compiled again only if it then differs.
"""

import collections
import gc
import sys
import sysconfig
import types
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vogn_optax._util.jit_arrays import is_array, jit_split, split_arrays, static_part
from vogn_optax._util.trees import is_traced

# Past these sizes a trace is no slower than the walk.
_MOST_OBJECTS = 200_000
_MOST_BYTES = 2**28
# Bounded, because a program keeps alive whatever its functions close over.
_MOST_PROGRAMS = 16
# The globals of this code are taken to be constant.
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
    "<frozen",
)
_JITTED = type(jax.jit(abs))


class CurrentJit:
    """`jit_arrays(fn)`, which answers for what the functions in its first argument read now."""

    def __init__(self, fn: Callable[..., Any]):
        self._fn = fn
        self._programs: collections.OrderedDict[Any, Any] = collections.OrderedDict()

    def __call__(self, *args: Any) -> Any:
        operands = split_arrays(args)
        arrays = list(filter(is_array, operands[0]))
        key = static_part(args)
        before, program = self._programs.pop(key, (None, None))
        now = None if before is None else _snapshot(args[0])
        is_current = now is not None and now == before
        if not is_current:
            fresh = jit_split(self._fn)
            can_compare = program is not None and not any(map(is_traced, arrays))
            if not (can_compare and _text(program, operands) == _text(fresh, operands)):
                program = fresh
        result = program(*operands)
        # After the call, since a trace may itself change things, such as caches.
        self._programs[key] = before if is_current else _snapshot(args[0]), program
        if len(self._programs) > _MOST_PROGRAMS:
            self._programs.popitem(last=False)
        return result


def _text(program: Any, operands: tuple[Any, ...]) -> object:
    """The program with its constants. One that holds another trace's values equals no other."""
    traced = program.trace(*operands)
    return object() if any(map(is_traced, traced.jaxpr.consts)) else traced.lower().as_text()


class _Same:
    """Equal to another for as long as both name one living array. It does not keep that alive."""

    def __init__(self, array: jax.Array):
        self.array = weakref.ref(array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.array() is other.array() is not None


def _snapshot(tree: Any) -> list[Any] | None:
    """A mark for all that can be reached from the static part of `tree`, unless it is too much."""
    leaves, structure = jax.tree.flatten(tree)
    queue = [leaf for leaf in leaves if not is_array(leaf)]
    nodes: list[Any] = [structure]
    for node in nodes:
        queue.append(node.node_data())
        nodes += node.children()
    marks: list[Any] = []
    places: dict[int, int] = {}
    size = 0
    for value in queue:
        if isinstance(value, str | bytes | int | None):
            marks.append((type(value), value))
        elif isinstance(value, float | complex | np.generic):
            marks.append(repr(value))
        elif id(value) in places:
            marks.append(places[id(value)])
        else:
            places[id(value)] = len(places)
            if isinstance(value, np.ndarray):
                size += value.nbytes
                if size > _MOST_BYTES:
                    return None
                marks.append((value.shape, value.dtype, zlib.crc32(value.tobytes())))
            elif isinstance(value, jax.Array):
                marks.append(_Same(value))
            else:
                parts = list(_parts(value))
                queue += parts
                code = value.__code__ if isinstance(value, types.FunctionType) else type(value)
                is_opaque = not (parts or isinstance(value, list | tuple | dict | set))
                marks.append((code, id(value) if is_opaque else len(parts)))
        if len(queue) > _MOST_OBJECTS:
            return None
    return marks


def _parts(value: Any) -> Iterator[Any]:
    """What code that is given `value` can read through it."""
    if isinstance(value, types.FunctionType):
        yield from (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
        if not value.__code__.co_filename.startswith(_LIBRARIES):
            yield from _named(value.__globals__, list(_names(value.__code__)), set())
    elif isinstance(value, type):
        if _is_own(sys.modules.get(value.__module__)):
            yield from (*value.__bases__, *vars(value).values())
    elif not isinstance(value, types.ModuleType | _JITTED):
        yield from gc.get_referents(value)
        yield from value if isinstance(value, dict) else ()


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _named(space: dict[str, Any], names: list[str], seen: set[int]) -> Iterator[Any]:
    """The values of `names` in a module, and in the user's own modules among those."""
    seen.add(id(space))
    for value in (space[name] for name in names if name in space):
        yield value
        if isinstance(value, types.ModuleType) and id(vars(value)) not in seen and _is_own(value):
            yield from _named(vars(value), names, seen)


def _is_own(module: types.ModuleType | None) -> bool:
    """Whether `module` is the user's. A notebook has no file, and nor has a built-in module."""
    if module is None:
        return True
    file = vars(module).get("__file__") or ""
    return module.__name__ not in sys.builtin_module_names and not file.startswith(_LIBRARIES)
