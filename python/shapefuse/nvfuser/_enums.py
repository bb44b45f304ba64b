"""nvFuser's enumerations."""

from enum import Enum, auto


class _Spelled(Enum):
    """Prints as the source that names it."""

    def __repr__(self) -> str:
        return str(self)


class DataType(_Spelled):
    """`Int` and `Index` have 64 bits. `Null` leaves the choice to the operator."""

    Double = auto()
    Float = auto()
    Half = auto()
    BFloat16 = auto()
    Int = auto()
    Int32 = auto()
    UInt64 = auto()
    Index = auto()
    Bool = auto()
    ComplexFloat = auto()
    ComplexDouble = auto()
    Float8_e4m3fn = auto()
    Float8_e5m2 = auto()
    Float8_e8m0fnu = auto()
    Float4_e2m1fn = auto()
    Float4_e2m1fn_x2 = auto()
    Null = auto()


class ParallelType(_Spelled):
    """`grid_*` binds a loop to blocks, and `block_*` to the threads of a block."""

    serial = auto()
    grid_x = auto()
    grid_y = auto()
    grid_z = auto()
    block_x = auto()
    block_y = auto()
    block_z = auto()
    vectorize = auto()
    unroll = auto()
    unswitch = auto()
    mma = auto()
    tma = auto()
    stream = auto()
    mesh_x = auto()
    mesh_y = auto()
    mesh_z = auto()


class MemoryType(_Spelled):
    """`global` is a keyword: write `MemoryType.global_` or use `getattr`."""

    local = 1
    shared = 2
    vars()["global"] = 3
    global_ = 3
    tensor = 4
    symmetric = 5


class LoadStoreOpType(_Spelled):
    set = auto()
    load_matrix = auto()
    cp_async = auto()
    tma = auto()


class CacheOp(_Spelled):
    unspecified = 1
    all_levels = 2
    streaming = 3
    vars()["global"] = 4
    global_ = 4


class SchedulerType(_Spelled):
    none = auto()
    no_op = auto()
    pointwise = auto()
    reduction = auto()
    inner_persistent = auto()
    outer_persistent = auto()
    inner_outer_persistent = auto()
    transpose = auto()
    resize = auto()
    matmul = auto()
    expr_eval = auto()
