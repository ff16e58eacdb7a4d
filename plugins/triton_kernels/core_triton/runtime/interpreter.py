"""Makes Triton's interpreter several times as fast, without changing any result.

Each `tl` operation checks, promotes and broadcasts its operands, and then calls the interpreter's
IR builder, which computes with NumPy. The first part takes most of the time, and depends only on
the operands' types. So the builder's calls are recorded once for those types, and then replayed.
"""

from collections.abc import Callable, Hashable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from triton import language as tl
from triton.runtime import interpreter

_FUNCTIONS = (
    *("load", "store", "arange", "full", "cast", "where", "minimum", "maximum", "dot"),
    *("abs", "exp", "exp2", "log", "log2", "sqrt", "rsqrt", "div_rn", "reshape", "trans"),
)
"""These are recorded, along with the operators of tensors and `to`."""
_MAX_RECORDINGS = 4096  # of one operation, which has one for each value of a constant operand

Handle = interpreter.TensorHandle


@cache
def speed_up_interpreter() -> None:
    """Patch `triton.language` for good. A process that interprets kernels cannot compile any."""
    # Triton redefines the language at each launch, and again for each function that a kernel calls.
    if not callable(patch := getattr(interpreter, "_patch_lang", None)):
        return
    builtins = (name for name, member in vars(tl.tensor).items() if tl.core.is_builtin(member))
    methods = ["to", *(name for name in builtins if name.startswith("__"))]
    scope = SimpleNamespace(restore=lambda: None)
    patch(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: scope
    for owner, names in ((tl, _FUNCTIONS), (tl.tensor, methods)):
        for name in names:
            setattr(owner, name, _recorded(getattr(owner, name)))
    # It repeats integer arithmetic in 64 bits, for a check that is off.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    interpreter._get_np_dtype = _cached_by_name(interpreter._get_np_dtype)
    interpreter._convert_float = _with_tables(interpreter._convert_float)


class _Recording:
    """The builder's calls for one operation. While it records, it stands in for the builder.

    The operation's values are numbered: first its tensor operands, then the result of each call.
    """

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._values: list[Any] = []
        self._calls: list[tuple[str, list[Any], list[tuple[int, int]]]] = []
        args = [*map(self._operand, args)]
        kwargs = {name: self._operand(each) for name, each in kwargs.items()}
        interpreter.interpreter_semantic.builder = self
        try:
            self.result = function(*args, **kwargs)
        finally:
            interpreter.interpreter_semantic.builder = interpreter.interpreter_builder
        self._returned = self._number(getattr(self.result, "handle", None))
        self.replayable = isinstance(self.result, tl.tensor)
        self._values.clear()

    def __getattr__(self, name: str) -> Any:
        member = getattr(interpreter.interpreter_builder, name)

        def record(*args: Any) -> Any:
            result = member(*args)
            numbers = enumerate(map(self._number, args))
            # A call that depends on no operand gives a constant, which needs no replay.
            if inputs := [(place, number) for place, number in numbers if number is not None]:
                constants = [None if self._number(each) is not None else each for each in args]
                self._calls.append((name, constants, inputs))
                self._values.append(result)
            return result

        return record if name.startswith("create_") else member

    def replay(self, values: list[Any]) -> Any:
        """Run the operation on the handles of other operands."""
        for name, constants, inputs in self._calls:
            args = constants.copy()
            for place, number in inputs:
                args[place] = values[number]
            values.append(getattr(interpreter.interpreter_builder, name)(*args))
        result = object.__new__(tl.tensor)
        result.__dict__.update(self.result.__dict__)
        if self._returned is not None:
            result.handle = values[self._returned]
        return result

    def _operand(self, operand: Any) -> Any:
        """Give a tensor a handle of its own, so that `x * x` is recorded with two operands."""
        if not isinstance(operand, tl.tensor):
            return operand
        self._values.append(Handle(operand.handle.data, operand.handle.dtype))
        return tl.tensor(self._values[-1], operand.type)

    def _number(self, value: Any) -> int | None:
        numbers = (n for n, each in enumerate(self._values) if each is value)
        return next(numbers, None) if isinstance(value, Handle) else None


def _recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    recordings: dict[Hashable, _Recording] = {}
    semantic, builder = interpreter.interpreter_semantic, interpreter.interpreter_builder

    def call(*args: Any, **kwargs: Any) -> Any:
        if semantic.builder is not builder:  # this is part of an operation that is being recorded
            return function(*args, **kwargs)
        handles, key = [], list[Hashable](kwargs)
        for each in (*args, *kwargs.values()):
            if type(each) is tl.tensor:
                handles.append(each.handle)
                key.append(each.type.name)
            else:
                key.append(_describe(each))
        if recording := recordings.get(signature := tuple(key)):
            return recording.replay(handles)
        if len(recordings) == _MAX_RECORDINGS:
            recordings.clear()
        if (new := _Recording(function, args, kwargs)).replayable:
            recordings[signature] = new
        return new.result

    return call


def _describe(constant: Any) -> Hashable:
    """A key for an operand that is not a tensor. It tells 1 from 1.0, and 0.0 from -0.0."""
    if constant is None or type(constant) is int:
        return constant
    if isinstance(constant, tl.constexpr):
        return "constexpr", _describe(constant.value)
    if isinstance(constant, tuple | list | tl.tuple):
        return "sequence", *map(_describe, constant)
    if isinstance(constant, bool | float | str | slice | tl.dtype):
        return type(constant).__name__, repr(constant)
    return object()  # it equals no other, so the operation is never replayed


def _cached_by_name(numpy_type: Callable[[Any], np.dtype]) -> Callable[[Any], np.dtype]:
    known: dict[str, np.dtype] = {}

    def lookup(triton_type: Any) -> np.dtype:
        if triton_type.name not in known:
            known[triton_type.name] = numpy_type(triton_type)
        return known[triton_type.name]

    return lookup


def _with_tables(convert: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Convert between float types by a table of `convert`'s own results, if no value has more than
    16 significant bits. That is so for fp32 values that a kernel has already rounded."""

    @cache
    def table(source: Any, target: Any, rounding: Any) -> np.ndarray:
        width = source.primitive_bitwidth
        every = np.arange(1 << min(width, 16), dtype=f"uint{width}") << max(0, width - 16)
        return convert(every, source, target, rounding)

    def lookup(values: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
        bits = values.view(f"u{values.itemsize}")
        if (dropped := 8 * values.itemsize - 16) > 0:
            if (bits << 16).any():
                return convert(values, source, target, rounding)
            bits = bits >> dropped
        return table(source, target, rounding).take(bits)

    return lookup
