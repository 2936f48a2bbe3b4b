"""Seeded random chains of array operations on `x0: f32[T, 12]`, where T is a symbolic size."""

import math

T = 67  # prime placeholder for the symbolic size in a shape


def format_length(length):
    return f"{length // T} * T" if length % T == 0 else str(length)


def format_shape(shape):
    return f"[{', '.join(map(format_length, shape))}]"


def generate_reshape_expression(rng, x, shape):
    unfactored_size, factors = math.prod(shape), []
    for prime in (2, 3, 5, T):
        while unfactored_size % prime == 0:
            unfactored_size //= prime
            factors.append(prime)
    rng.shuffle(factors)
    new_shape = [unfactored_size, *[1] * rng.randrange(3)]
    for factor in factors:
        new_shape[rng.randrange(len(new_shape))] *= factor
    return f"reshape({x}, {format_shape(new_shape)})", new_shape


def generate_transpose_expression(rng, x, shape):
    axes = rng.sample(range(len(shape)), len(shape))
    return f"transpose({x}, {axes})", [shape[axis] for axis in axes]


def generate_axis_expression(rng, x, shape):
    axis = rng.randrange(len(shape))
    length, leading_slices, step = shape[axis], ":, " * axis, rng.choice([2, 3])
    expression, new_length = rng.choice(
        [
            (f"cumsum({x}, {axis})", length),
            (f"sort({x}, {axis})", length),
            (f"softmax({x}, {axis})", length),
            (f"roll({x}, 1, {axis})", length),
            (f"{x}[{leading_slices}::-1]", length),
            (f"{x}[{leading_slices}{step - 1}::{step}]", length // step),
            (f"{x}[{leading_slices}:{x}.shape[{axis}] // 2]", length // 2),
            (f"concatenate([{x}, sin({x})], {axis})", 2 * length),
            (f"sum({x}, {axis}, keepdims=true)", 1),
            (f"top_k({x}, 1, {axis})[0]", 1),
        ]
    )
    return (expression, [*shape[:axis], new_length, *shape[axis + 1 :]]) if new_length else (x, shape)


def generate_matmul_expression(rng, x, shape):
    if len(shape) > 1 and rng.random() < 0.5:
        return f"einsum('...ij,...kj->...ik', {x}, sin({x}))", [*shape[:-1], shape[-2]]
    return f"{x} @ sin(reshape(arange({x}.shape[-1] * 2), [-1, 2]))", [*shape[:-1], 2]


def generate_scatter_expression(rng, x, shape):
    rows = rng.choice([f"arange(len({x})) * 0", f"arange(len({x})) % 2", f"arange(len({x}))[::-1]"])
    return f"{x} + add_at(zeros({x}.shape), {rows} % len({x}), {x})", shape


def generate_flat_gather_expression(rng, x, shape):
    size, stride = math.prod(shape), rng.choice([2, 3, 4, 12])
    if size % stride or rng.random() < 0.4:
        index = rng.choice(["arange(n)", "arange(n) - 1", "arange(n) // 2", "arange(n)[::-1]", "arange(n) * 0"])
        return f"reshape(reshape({x}, -1)[{index.replace('(n)', f'({x}.size)')}], {x}.shape)", shape
    offset = rng.choice([0, 1, stride - 1, -1])
    return f"reshape({x}, -1)[arange({x}.size // {stride}) * {stride} + {offset}]", [size // stride]


def generate_size_dependent_expression(rng, x, shape):
    length = f"{x}.shape[{rng.randrange(len(shape))}]"
    return rng.choice([f"abs({x}) ** ({length} / 2)", f"{x} / {length}", f"{x} if {length} != 6 else -{x}"]), shape


GENERATORS = (
    *(
        generate_reshape_expression,
        generate_reshape_expression,
        generate_transpose_expression,
        generate_axis_expression,
        generate_axis_expression,
    ),
    *(
        generate_axis_expression,
        generate_matmul_expression,
        generate_scatter_expression,
        generate_flat_gather_expression,
        generate_size_dependent_expression,
    ),
)


def generate_chain(rng, *, keeps_symbol):
    """Return the lines that define x1, x2 ..., and the last one's shape. With `keeps_symbol`, each has an axis T."""
    shape, lines = [T, 12], []
    for _ in range(rng.randint(1, 5)):
        expression, new_shape = rng.choice(GENERATORS)(rng, f"x{len(lines)}", shape)
        size = math.prod(new_shape)
        if (size % T == 0 or not keeps_symbol) and size % T**2 and size < 1000 * T:
            lines.append(f"  x{len(lines) + 1}: {expression}")
            shape = new_shape
    return lines, shape
