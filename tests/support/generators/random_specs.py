"""Seeded random specs, each with its inputs and NumPy's result for the same expressions."""

import math
from functools import reduce

import numpy as np

from tests.support.spec_helpers import NON_NUMPY_FUNCTIONS

DIM_SIZES = (1, 2, 3, 5, 7, 16, 17, 32, 48, 61)
MAX_ELEMENT_COUNT = 40_000
NUMPY_NAMESPACE = {name: getattr(np, name) for name in dir(np) if not name.startswith("_")} | {
    "true": True,
    "false": False,
    "f32": np.float64,
    "i32": np.int64,
    "sliding_window_view": np.lib.stride_tricks.sliding_window_view,
    "erf": np.vectorize(math.erf, otypes=[float]),
    **NON_NUMPY_FUNCTIONS,
    "u32": np.uint32,
    "iterate": lambda block, trip_count, start, until=lambda _: False: reduce(
        lambda x, _: x if until(x) else block(x), range(trip_count), start
    ),
}
# The first block is element-wise. The others need one dispatch per iteration.
ITERATION_BLOCKS = {"decay": "cos(a) * 0.5", "centre": "tanh(a - mean(a)) / 2", "mix": "(a + a[..., ::-1] / 2) / 2"}
BLOCKS = {**ITERATION_BLOCKS, "halve": "a / 2", "is_small": "max(abs(a)) < 1"}
NUMPY_NAMESPACE |= {name: eval(f"lambda a: {body}", NUMPY_NAMESPACE) for name, body in BLOCKS.items()}


class RandomSpec:
    """A random array spec. Discontinuous operations get only exact values, so f32 and f64 take the same branches."""

    def __init__(self, seed, expression_count=10):
        self.rng = np.random.default_rng(seed)
        self.inputs, self.values, self.expressions = {}, {}, {}
        self.result_names = [self.add_input(self.choose_shape())]
        generators = [getattr(self, name) for name in dir(self) if name.startswith("generate_")]
        while len(self.expressions) < expression_count:
            x = self.result_names[-1] if self.rng.random() < 0.7 else self.choose_option(self.result_names)
            expression = self.choose_option(generators)(x, self.values[x].shape)
            if expression:
                value = np.asarray(eval(expression, NUMPY_NAMESPACE, self.values), np.float64)
                if value.size <= MAX_ELEMENT_COUNT and value.ndim <= 4 and np.abs(value).max(initial=0) < 100:
                    name = f"v{len(self.expressions)}"
                    self.expressions[name], self.values[name] = expression, value
                    self.result_names.append(name)
        self.outputs = sorted(
            {self.result_names[-1], self.choose_option(self.result_names), self.choose_option(self.result_names)}
        )

    @property
    def text(self):
        dtype_names = {"f": "f32", "i": "i32"}
        inputs = "".join(f"  {name}: {dtype_names[x.dtype.kind]}{list(x.shape)}\n" for name, x in self.inputs.items())
        graph = "".join(f"  {name}: {expression}\n" for name, expression in self.expressions.items())
        blocks = "".join(f"  {name}(a): {body}\n" for name, body in BLOCKS.items())
        return f"inputs:\n{inputs}blocks:\n{blocks}graph:\n{graph}outputs: [{', '.join(self.outputs)}]\n"

    @property
    def expected_outputs(self):
        return {name: self.values[name].astype(np.float32) for name in self.outputs}

    def choose_option(self, options):
        return options[self.rng.integers(len(options))]

    def choose_shape(self):
        return tuple(self.choose_option(DIM_SIZES) for _ in range(self.choose_option([1, 2, 2, 2, 3])))

    def add_input(self, shape, integer_bound=None):
        name = f"x{len(self.inputs)}"
        value = (
            self.rng.standard_normal(shape, np.float32)
            if integer_bound is None
            else self.rng.integers(-integer_bound, integer_bound, shape)
        )
        self.inputs[name] = np.asarray(value)
        self.values[name] = self.inputs[name].astype(np.float64 if integer_bound is None else np.int64)
        return name

    def choose_broadcast_operand(self, shape):
        """Return the name of an existing value or a new input that broadcasts with `shape`."""
        same_shape_names = [name for name in self.result_names if self.values[name].shape == shape]
        if same_shape_names and self.rng.random() < 0.6:
            return self.choose_option(same_shape_names)
        return self.add_input(
            tuple(self.choose_option([1, length, length]) for length in shape[self.choose_option([0, 0, 1]) :])
        )

    def generate_unary_expression(self, x, shape):
        templates = [
            "tanh({} * 30) / 30",
            "sin({})",
            "cos({})",
            "erf({})",
            "abs({})",
            "-{}",
            "exp(-abs({}))",
            "log({} ** 2 + 1)",
        ]
        templates += ["tan(tanh({}))", "arcsin(tanh({}) / 2)", "arccos(sin({}) / 2)", "arctan({})", "log1p(abs({}))"]
        templates += ["expm1(-abs({}))", "abs(exp(1j * {}) / (1 + 2j) - 1)"]
        return self.choose_option(
            [*templates, "sqrt(abs({}) + 1)", "({} - 1) ** 3 / 20", "(abs({}) + 1) ** 0.3"]
        ).format(x)

    def generate_binary_expression(self, x, shape):
        templates = ["{} + {}", "{} - {}", "{} * {}", "{} / (abs({}) + 1)", "maximum({}, {})", "minimum({}, {})"]
        templates.append("arctan2({}, abs({}) + 1)")
        return self.choose_option(templates).format(x, self.choose_broadcast_operand(shape))

    def generate_select_expression(self, x, shape):
        a, b = self.add_input(shape, 9), self.add_input(shape[-1:], 4)
        conditions = [
            f"{a} > {b}",
            f"({a} % 3 == 1) | ~({b} < 0)",
            f"{a} // ({b} * 2 + 1) != 0",
            f"({a} >= 0) ^ ({b} <= 1)",
            f"(astype({a}, u32) * 2654435761 >> 9 ^ astype({b} << 2, u32)) % 3 == 1",
            f"isnan(sqrt({a})) | ~isfinite(1 / {b})",
        ]
        condition = self.choose_option(conditions)
        alternative = self.choose_option([self.choose_broadcast_operand(shape), f"{a} * 0.25", "-1.5"])
        return f"where({condition}, {x}, {alternative})"

    def generate_reduce_expression(self, x, shape):
        axis = self.choose_option(
            [None, *range(-len(shape), len(shape)), *[tuple(range(0, len(shape), 2))] * bool(shape)]
        )
        reduction = self.choose_option(["sum", "mean", "max", "min", "nansum", "nanmean", "median", "prod"])
        if reduction.startswith("nan"):
            x = f"where({self.add_input(shape, 3)} == 0, nan, {x})"
        x = f"1 + tanh({x}) / 64" if reduction == "prod" else x
        return f"{reduction}({x}, axis={axis}, keepdims={self.choose_option(['true', 'false'])})"

    def generate_normalize_expression(self, x, shape):
        if shape:
            axis = self.choose_option([-1, -1, 0])
            return (
                f"{x} / sqrt(mean({x} ** 2, axis={axis}, keepdims=true) + 1) * {self.choose_broadcast_operand(shape)}"
            )

    def generate_argmax_expression(self, x, shape):
        input_with_ties = self.add_input((*shape, self.choose_option(DIM_SIZES)), 5)
        return f"{x} + argmax({self.choose_option([input_with_ties, input_with_ties + ' * 0.5'])}, axis=-1) * 0.125"

    def generate_transpose_expression(self, x, shape):
        return f"transpose({x}, {self.rng.permutation(len(shape)).tolist()})" if shape else None

    def generate_reshape_expression(self, x, shape):
        size = math.prod(shape)
        return f"reshape({x}, [-1, {self.choose_option([n for n in range(1, min(size, 64) + 1) if size % n == 0])}])"

    def generate_slice_expression(self, x, shape):
        def choose_subscript(length):
            start = self.rng.integers(length)
            return self.choose_option([":", ":", "::-1", f"{start}:", f":{start + 1}:2", f"{start}::-3", str(start)])

        return f"{x}[{', '.join([*map(choose_subscript, shape), self.choose_option(['...', 'None'])])}]"

    def generate_concatenate_expression(self, x, shape):
        if shape:
            axis = self.rng.integers(len(shape))
            extra_input = self.add_input((*shape[:axis], self.choose_option(DIM_SIZES[:5]), *shape[axis + 1 :]))
            parts = [self.choose_option([x, extra_input, f"{x} * 2"]) for _ in range(self.choose_option([1, 2, 5]))]
            return f"concatenate([{', '.join([x, *parts])}], axis={axis})"

    def generate_pad_expression(self, x, shape):
        if shape:
            mode = self.choose_option(
                ["'constant'", "constant_values=-1.5", "'edge'", "'reflect'", "'symmetric'", "'wrap'"]
            )
            return f"pad({x}, {self.rng.integers(0, 4, (len(shape), 2)).tolist()}, {mode})"

    def generate_window_expression(self, x, shape):
        if shape:
            axis = self.rng.integers(len(shape))
            windows = f"sliding_window_view({x}, {min(shape[axis], self.choose_option(DIM_SIZES[:4]))}, {axis})"
            return self.choose_option([windows, f"max({windows}, axis=-1)", f"mean({windows}[::2], axis=-1)"])

    def generate_gather_expression(self, x, shape):
        if shape:
            axis = self.rng.integers(len(shape))
            return f"take({x}, {self.add_input(self.choose_shape()[:2], shape[axis])}, axis={axis})"

    def generate_arange_expression(self, x, shape):
        return f"{x} + cos(arange({shape[-1]}) * 0.5)" if shape else None

    def generate_matmul_expression(self, x, shape):
        if shape:
            column_count = self.choose_option(DIM_SIZES)
            first_matmul, second_matmul = (f"({x} @ {self.add_input((shape[-1], column_count))})" for _ in range(2))
            return (
                self.choose_option([first_matmul, f"tanh{first_matmul} * {second_matmul}"]) + f" / {shape[-1] ** 0.5}"
            )

    def generate_batched_matmul_expression(self, x, shape):
        if len(shape) in (2, 3):
            w = self.add_input((shape[0] if len(shape) == 3 else 3, shape[-1], self.choose_option(DIM_SIZES[4:])))
            return f"{x} @ {w} / {shape[-1] ** 0.5}"

    def generate_gram_matrix_expression(self, x, shape):
        return f"{x} @ transpose({x}) / {shape[1]}" if len(shape) == 2 else None

    def generate_scan_expression(self, x, shape):
        axis = self.choose_option([None, *range(len(shape))])
        templates = ["cumsum({}, {}) / 8", "cummax({}, {})", "cummin({}, {})", "cumprod(1 + tanh({}) / 64, {})"]
        return self.choose_option(templates).format(x, axis)

    def generate_sort_expression(self, x, shape):
        if shape:
            axis, input_with_ties = self.rng.integers(len(shape)), self.add_input(shape, 5)
            k = self.rng.integers(shape[axis]) + 1
            argsort_expression = f"{x} + argsort({input_with_ties}, {axis}, stable=true) * 0.125"
            return self.choose_option([f"sort({x}, {axis})", argsort_expression, f"top_k({x}, {k}, {axis})[0]"])

    def generate_scatter_expression(self, x, shape):
        if shape:
            bin_count = self.choose_option(DIM_SIZES)
            bin_indices = self.add_input((math.prod(shape),), bin_count)
            bincount_expression = f"bincount({bin_indices} % {bin_count}, reshape({x}, -1), {bin_count}) / 8"
            add_at_expression = (
                f"add_at({self.add_input((bin_count, *shape[1:]))}, {self.add_input(shape[:1], bin_count)}, {x})"
            )
            return self.choose_option([bincount_expression, add_at_expression])

    def generate_along_axis_expression(self, x, shape):
        if shape:
            axis = self.rng.integers(len(shape))
            templates = [f"norm({x}, axis={axis})", f"quantile({x}, [0.1, 0.75], {axis})", f"tile({x}, [2, 1])"]
            templates += [f"take_along_axis({x}, {self.add_input(shape, shape[axis])}, {axis})"]
            templates += [f"diff({x}, axis={axis})"] * (shape[axis] > 1) + [f"diag({x})"] * (len(shape) < 3)
            return self.choose_option(templates)

    def generate_table_expression(self, x, shape):
        table = self.add_input((self.choose_option(DIM_SIZES),), 9)
        side, mode = self.choose_option(["left", "right"]), self.choose_option(["full", "same", "valid"])
        return self.choose_option(
            [
                f"{x} + searchsorted(sort({table}), {self.add_input(shape, 9)}, '{side}') * 0.125",
                f"interp({x}, cumsum(abs({table}) + 1) - 9, {table})",
                f"convolve(reshape({x}, -1), {table}, '{mode}') / 32",
            ]
        )

    def generate_fourier_expression(self, x, shape):
        if shape:
            arguments = f"{self.choose_option([*DIM_SIZES, shape[0]])}, {self.rng.integers(len(shape))}, 'ortho'"
            templates = [f"fft({x}, {arguments}).imag", f"abs(ifft({x} * 1j + 1, {arguments}))"]
            templates += [f"irfft(rfft({x}, {arguments}) * (0.5 + 1j), {arguments})"]
            if len(shape) > 1:
                templates += [f"ifft2(fft2({x}) * 1j).imag", f"irfft2(rfft2({x}), {list(shape[-2:])}, [-2, -1])"]
            return self.choose_option(templates)

    def generate_segment_expression(self, x, shape):
        if shape:
            axis = self.rng.integers(len(shape))
            cuts = self.add_input((self.choose_option(DIM_SIZES),), shape[axis])
            offsets = f"concatenate([[0], sort(abs({cuts})), [{shape[axis]}]])"
            if axis == 0 and len(shape) < 3 and self.rng.random() < 0.4:
                data, indices = self.add_input(shape[:1]), self.add_input(shape[:1], shape[0])
                return f"csr_matvec({data}, {indices}, {offsets}, {x})"
            return f"clip(segment_reduce({x}, {offsets}, '{self.choose_option(['sum', 'max', 'min'])}', {axis}), -9, 9)"

    def generate_random_expression(self, x, shape):
        draw = self.choose_option([f"uniform({x}, 2", f"normal({x}, 0.5", f"{x} + 0.125 * integers(-3, 9"])
        return f"{draw}, size={list(shape)}, seed={self.add_input((), 99)}, stream={self.rng.integers(3)})"

    def generate_conditional_loop_expression(self, x, shape):
        times = f"abs({self.add_input((), 6)})"
        return f"{x} + iterate(halve, {times}, {self.add_input(shape, 9)} * 1.0, until=is_small)"

    def generate_iterate_expression(self, x, shape):
        return (
            f"iterate({self.choose_option(list(ITERATION_BLOCKS))}, {self.choose_option([1, 2, 5])}, {x})"
            if shape
            else None
        )
