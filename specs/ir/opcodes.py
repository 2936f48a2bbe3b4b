"""The opcodes of the IR. op_definitions.py declares the operands, attributes and traits of each."""

from enum import Enum, auto


class Op(Enum):
    """An opcode. `str(op)` is its name in lower case."""

    __hash__ = object.__hash__  # Enum's own is a Python function, and ops are hashed for every node

    def __str__(self) -> str:
        return self.name.lower()

    # Leaves
    INPUT = auto()  # an array from the caller
    STATE = auto()  # an array that persists from the previous call
    WEIGHT = auto()  # a checkpoint's tensor, or consecutive rows of it
    CONSTANT = auto()  # the result of constant folding
    LITERAL = auto()  # a scalar
    IOTA = auto()  # 0, 1, 2 ...

    # Data movement
    RESHAPE = auto()
    BROADCAST = auto()
    TRANSPOSE = auto()
    SLICE = auto()
    PAD = auto()  # extends one axis with zeros or with its own elements
    WINDOW = auto()  # replaces one axis with two: the window's start, and the offset within it
    CONCATENATE = auto()
    GATHER = auto()  # numpy.take

    # Reductions, scans, sorts and transforms, all along the last axis
    REDUCE = auto()
    SEGMENT_REDUCE = auto()  # segment s is data[..., offsets[s] : offsets[s + 1]]
    SCAN = auto()  # inclusive
    SORT = auto()  # stable
    ARGSORT = auto()  # stable
    FFT = auto()  # the forward transform of real + 1j * imag; a new last axis holds the two parts

    # Scatter and matmul
    SCATTER = auto()  # adds updates[M, W] to the rows indices[M] of zeros[bins, W]
    MATMUL = auto()  # x[M, K] @ w[N, K].T; with w[B, N, K], the rows of x form B equal batches, one per matrix
    QUANTIZE_ACTIVATIONS = auto()  # its operand, which a plan may quantize to int8 blocks

    # Loops; see loops.py
    LOOP = auto()  # its operands are all variables, then all initial values, then all next values
    LOOP_VARIABLE = auto()  # a variable's value at the start of an iteration
    LOOP_RESULT = auto()  # a variable's value after the loop; the only user of a LOOP
    ELEMENTWISE_LOOP = auto()  # a loop that runs per element; its operands are initial values, then captured values

    # Attention, on [tokens, heads, head size] arrays
    ATTENTION = auto()  # within one sequence
    BATCHED_ATTENTION = auto()  # the rows form B equal sequences, and sequence b has lengths[b] valid keys
    PAGED_ATTENTION = auto()  # over two KV_CACHE or two ENCODER_CACHE operands, through a page table
    SELECT_KEYS = auto()  # each token's key positions in the blocks of a KV_CACHE that score highest
    KV_CACHE = auto()  # writes one row per token to its slot of a persistent cache
    ENCODER_CACHE = auto()  # the cache that a KV_CACHE of the encoder's graph wrote; its row count is nominal

    # Recurrent layers and sampling
    RECURRENT_STATE = auto()  # persistent state slots, which the node's one user both reads and writes
    RECENT = auto()  # the last rows of each token's sequence, along a new last axis
    RECURRENCE = auto()  # gated linear attention; with a rate, the delta rule
    SAMPLE = auto()  # one token per row of logits

    # Element-wise ops, whose operands broadcast as in NumPy; see elementwise.py
    EXP = auto()
    LOG = auto()
    SQRT = auto()
    TANH = auto()
    SIN = auto()
    COS = auto()
    ERF = auto()
    ERFINV = auto()
    FLOOR = auto()
    CEIL = auto()
    ABS = auto()
    NEGATIVE = auto()
    INVERT = auto()
    TO_F32 = auto()
    TO_I32 = auto()
    TO_U32 = auto()
    TO_BOOL = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    FLOOR_DIVIDE = auto()
    REMAINDER = auto()
    POWER = auto()
    ARCTAN2 = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    BITWISE_AND = auto()
    BITWISE_OR = auto()
    BITWISE_XOR = auto()
    LEFT_SHIFT = auto()
    RIGHT_SHIFT = auto()
    THREEFRY = auto()  # word 0 or 1 of Threefry-2x32-20
    LESS = auto()
    LESS_EQUAL = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    WHERE = auto()
    COPY = auto()  # forces its operand into a new buffer
    CHECK = auto()  # its first operand, checked to meet a condition
    CHECK_RANGE = auto()  # clamps indices, and reports those that it changes
