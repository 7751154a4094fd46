"""Operations that a Numba kernel calls and that emit LLVM instructions in place, and the operands that they take.

A kernel builds an operand, such as ``Strided(at(panel, 16), pitch)``, from pointers and integers. The operation gets
the same tuple at compile time, with a `Pointer` or an LLVM value in each field. Positions count elements, and are not
checked.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic

intrinsic: Any = numba_intrinsic  # its callers leave out the first argument, which a type checker cannot know


class Strided(NamedTuple):
    """Rows in memory, of which row r starts at ``start + r * pitch``."""

    start: Any
    pitch: Any

    def row(self, number: Any) -> "Pointer":
        return self.start.moved(number, self.pitch)


class Factor(NamedTuple):
    """One side of a sum of products. Term t of its row r is at ``start + r * pitch + t * step``."""

    start: Any
    pitch: Any
    step: Any

    def term(self, row: Any, term: Any) -> "Pointer":
        return self.start.moved(term, self.step).moved(row, self.pitch)


class Product(NamedTuple):
    """A product, whose row r is the sum over t < depth of ``left.term(r, t)`` times vector t of the strip `right`.

    Unless `second` is 0, another strip starts that many elements after `right`, and the product is twice as wide.
    """

    left: Factor
    right: Any
    depth: Any
    second: Any


class Upcoming(NamedTuple):
    """Memory to prefetch during a product: term t fetches ``start + t * step``, in bytes."""

    start: Any
    step: Any


@dataclass(frozen=True)
class Pointer:
    """An address, while instructions are emitted."""

    builder: Any
    address: Any
    dtype: Any  # of the elements, as Numba's type
    element: Any  # and as LLVM's

    def moved(self, count: Any, stride: Any = 1) -> "Pointer":
        """``count * stride`` elements further on. Either may be a Python integer."""
        factors = (cgutils.intp_t(factor) if isinstance(factor, int) else factor for factor in (count, stride))
        return replace(self, address=self.builder.gep(self.address, [self.builder.mul(*factors)]))

    def as_bytes(self) -> "Pointer":
        return Pointer(self.builder, self.builder.bitcast(self.address, cgutils.voidptr_t), types.uint8, cgutils.int8_t)

    def load(self, kind: Any) -> Any:
        """A number or a vector, from an address that need not be aligned."""
        return self.builder.load(self.builder.bitcast(self.address, kind.as_pointer()), align=1)

    def store(self, value: Any) -> None:
        self.builder.store(value, self.builder.bitcast(self.address, value.type.as_pointer()), align=1)


@dataclass(frozen=True)
class ArrayOperand:
    """An array, while instructions are emitted. Its strides are in bytes."""

    start: Pointer
    shape: list[Any]
    strides: list[Any]
    itemsize: Any


def operation(returns: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Make ``emit(builder, *operands)`` something that a kernel calls as ``emit(*operands)``."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = (_unpacked(context, builder, *pair) for pair in zip(signature.args, values, strict=True))
            return emit(builder, *operands)

        def typed(*kinds: Any, **named: Any) -> Any:
            _, *operand_kinds = parameters.bind(*kinds, **named).args
            return returns(*operand_kinds), generate

        parameters = typed.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        typed.__name__ = emit.__name__
        typed.__doc__ = emit.__doc__
        return intrinsic(typed)

    return decorate


def _unpacked(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.NamedTuple | types.NamedUniTuple):
        fields = zip(kind.types, cgutils.unpack_tuple(builder, value), strict=True)
        return kind.instance_class(*(_unpacked(context, builder, *field) for field in fields))
    if isinstance(kind, types.CPointer):
        return Pointer(builder, value, kind.dtype, context.get_data_type(kind.dtype))
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        start = Pointer(builder, array.data, kind.dtype, context.get_data_type(kind.dtype))
        shape = cgutils.unpack_tuple(builder, array.shape)
        return ArrayOperand(start, shape, cgutils.unpack_tuple(builder, array.strides), array.itemsize)
    return context.cast(builder, value, kind, types.intp if isinstance(kind, types.Integer) else types.float64)


@intrinsic
def at(typing: Any, array: Any, index: Any) -> Any:
    """A pointer to element `index` of a contiguous array. Unlike a slice, it costs no reference count."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _unpacked(context, builder, array, values[0]).start.moved(values[1]).address

    return types.CPointer(array.dtype)(array, types.intp), generate


@operation(types.CPointer(types.uint8))
def at_byte(builder: Any, array: ArrayOperand, offset: Any) -> Any:
    """A pointer `offset` bytes into an array of any layout."""
    return array.start.as_bytes().moved(offset).address
