"""LLVM instructions on vectors of eight 52-bit limbs, one from each of eight numbers."""

# mypy: allow-untyped-calls
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

LANES = 8
LIMB_BITS = 52
LIMB_MASK = (1 << LIMB_BITS) - 1
CHOICES = 16

WORD = ir.IntType(64)
VECTOR = ir.VectorType(WORD, LANES)
POINTER = VECTOR.as_pointer()
ZERO, MASK, SHIFT = (ir.Constant(VECTOR, [value] * LANES) for value in (0, LIMB_MASK, LIMB_BITS))

Emitter = Callable[..., None]


class Vectors:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder
        # Each adds to its first operand one half of the 104-bit product of the other two.
        self.low, self.high = self._multiply_add("l"), self._multiply_add("h")

    def at(self, pointer: ir.Value, index: ir.Value | int) -> ir.Value:
        return self.builder.gep(pointer, [WORD(index) if isinstance(index, int) else index])

    def load(self, pointer: ir.Value, index: ir.Value | int) -> ir.Value:
        return self.builder.load(self.at(pointer, index), align=8)

    def store(self, value: ir.Value, pointer: ir.Value, index: ir.Value | int) -> None:
        self.builder.store(value, self.at(pointer, index), align=8)

    def variable(self) -> ir.Value:
        """A vector that starts at zero and that LLVM keeps in a register."""
        variable = cgutils.alloca_once(self.builder, VECTOR)
        self.builder.store(ZERO, variable)
        return variable

    def _multiply_add(self, half: str) -> Callable[..., ir.Value]:
        name = f"llvm.x86.avx512.vpmadd52{half}.uq.512"
        kind = ir.FunctionType(VECTOR, [VECTOR] * 3)
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return lambda *operands: self.builder.call(function, operands)


def outlined(emit: Emitter) -> Emitter:
    """Emit a call to one shared copy, which keeps compilation short and the code in cache."""

    def call(builder: ir.IRBuilder, *operands: ir.Value) -> None:
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(builder.module, kind, f"wardsum_{emit.__name__}")
        if function.is_declaration:
            function.linkage = "internal"
            function.attributes.add("noinline")
            body = ir.IRBuilder(function.append_basic_block())
            emit(body, *function.args)
            body.ret_void()
        builder.call(function, operands)

    return call


def array_intrinsic(emit: Emitter) -> Any:
    """Make a numba intrinsic on arrays from emit(builder, first array's length, *pointers)."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        pairs = zip(signature.args[0], cgutils.unpack_tuple(builder, arguments[0]), strict=True)
        arrays = [context.make_array(kind)(context, builder, value) for kind, value in pairs]
        pointers = [builder.bitcast(array.data, POINTER) for array in arrays]
        emit(builder, builder.extract_value(arrays[0].shape, 0), *pointers)
        return context.get_dummy_value()

    return intrinsic(lambda _, *arrays: (types.void(types.StarArgTuple(arrays)), generate))


@array_intrinsic
def copy(builder: ir.IRBuilder, limbs: ir.Value, out: ir.Value, source: ir.Value) -> None:
    cgutils.raw_memcpy(builder, out, source, limbs, 8 * LANES)


@array_intrinsic
def prefetch(builder: ir.IRBuilder, words: ir.Value, row: ir.Value) -> None:
    number = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [POINTER, number, number, number])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    to_read, keep_close, data = number(0), number(2), number(1)
    with cgutils.for_range(builder, builder.udiv(words, WORD(LANES))) as loop:
        builder.call(function, [builder.gep(row, [loop.index]), to_read, keep_close, data])


@array_intrinsic
def subtract_if_able(
    builder: ir.IRBuilder, limbs: ir.Value, out: ir.Value, number: ir.Value, modulus: ir.Value
) -> None:
    """out = number - modulus, or number where that would be negative, without a branch."""
    vectors = Vectors(builder)
    borrow = vectors.variable()
    with cgutils.for_range(builder, limbs) as loop:
        limb = builder.sub(vectors.load(number, loop.index), vectors.load(modulus, loop.index))
        limb = builder.add(limb, builder.load(borrow))
        vectors.store(builder.and_(limb, MASK), out, loop.index)
        builder.store(builder.ashr(limb, SHIFT), borrow)
    with cgutils.for_range(builder, limbs) as loop:
        limb = vectors.load(out, loop.index)
        change = builder.xor(limb, vectors.load(number, loop.index))
        vectors.store(
            builder.xor(limb, builder.and_(change, builder.load(borrow))), out, loop.index
        )


@array_intrinsic
def select(
    builder: ir.IRBuilder, limbs: ir.Value, out: ir.Value, entries: ir.Value, masks: ir.Value
) -> None:
    """out = the one of CHOICES entries whose mask is all ones. Every entry is read."""
    vectors = Vectors(builder)
    # LLVM cannot know that a mask from memory is all or nothing, so it cannot branch on one.
    choices = [
        (vectors.at(entries, builder.mul(limbs, WORD(i))), vectors.load(masks, i))
        for i in range(CHOICES)
    ]
    with cgutils.for_range(builder, limbs) as loop:
        limb = ZERO
        for entry, mask in choices:
            limb = builder.or_(limb, builder.and_(vectors.load(entry, loop.index), mask))
        vectors.store(limb, out, loop.index)
