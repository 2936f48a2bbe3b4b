"""Reads and writes array files."""

import io
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from executors.interface import Array
from gpuplan.inputs.images import encode_png
from specs.support.errors import UserError, suggest_name
from specs.support.files import write_atomically


def read_inputs(arguments: Sequence[str]) -> dict[str, Array]:
    """Return arrays by input name. Each of `arguments` is NAME=NUMBER, NAME=FILE, or a file of named arrays."""
    arrays: dict[str, Array] = {}
    for argument in arguments:
        name, separator, file = argument.partition("=")
        if not (separator and name.strip().isidentifier()):
            name, file = "", argument
        file_arrays = _parse_number(file) or _read_array_file(Path(file).expanduser())
        if name := name.strip():
            if len(file_arrays) != 1 and name not in file_arrays:
                raise UserError(f"{file} has no array named {name}.{suggest_name(name, file_arrays)}")
            file_arrays = {name: file_arrays[name] if name in file_arrays else next(iter(file_arrays.values()))}
        elif "" in file_arrays:
            raise UserError(f"{file} requires an input name: --input NAME={file}")
        elif file_arrays.keys() >= {"format", "shape"} and file_arrays["format"].dtype.kind in "SU":
            file_arrays = _select_csr_arrays(file, file_arrays)
        for duplicate_name in arrays.keys() & file_arrays.keys():
            raise UserError(f"the input {duplicate_name} is specified more than once")
        arrays |= file_arrays
    return arrays


def _parse_number(text: str) -> dict[str, Array]:
    """Return `text` as an unnamed scalar, or nothing if it is not a number or a file has that name."""
    for number_type in (int, float, complex):
        with suppress(ValueError):
            number = np.array(number_type(text))
            return {} if Path(text).is_file() else {"": number}
    return {}


def _select_csr_arrays(file: str, file_arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the arrays of a matrix that `scipy.sparse.save_npz` wrote. Those of CSC format would be its transpose."""
    if file_arrays["format"].tolist() not in (b"csr", "csr"):
        raise UserError(f"the sparse matrix in {file} is not in CSR format; save matrix.tocsr() instead")
    return {name: array for name, array in file_arrays.items() if name in ("data", "indices", "indptr")}


def _read_array_file(path: Path) -> dict[str, Array]:
    if not path.is_file():
        raise UserError(f"{path} is not a file; pass a .npy, .npz or .safetensors file")
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns about some invalid headers before it raises
            return _load_arrays(path)
    except PermissionError:
        raise
    except MemoryError:
        raise UserError(f"{path} declares an array that exceeds the available memory; rewrite or split it") from None
    except Exception:  # NumPy propagates the errors of Python's parser, zipfile and each decompressor
        raise UserError(
            f"{path} is not a valid .npy, .npz or .safetensors file with a numeric NumPy dtype; "
            "write it with numpy.save"
        ) from None


def _load_arrays(path: Path) -> dict[str, Array]:
    if path.suffix.lower() == ".safetensors":
        import safetensors.numpy

        return dict(safetensors.numpy.load_file(path))
    file_contents = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(file_contents, np.ndarray):
        return {"": file_contents}
    with file_contents:  # an archiver may have added non-array files
        return {name: array for name, array in file_contents.items() if isinstance(array, np.ndarray)}


def validate_output_path(path: Path, suffixes: Sequence[str] = (".npz", ".npy", ".png")) -> None:
    """Raise UserError if `path` cannot be an output file. Call this before computing the outputs."""
    if not path.absolute().parent.is_dir():
        raise UserError(f"the directory {path.parent} does not exist")
    is_stream = path.is_fifo() or path.is_char_device()
    if path.is_dir() or not (is_stream or path.suffix.lower() in suffixes):
        raise UserError(f"cannot write to {path}; expected a {', '.join(suffixes[:-1])} or {suffixes[-1]} file")


def write_outputs(path: Path, arrays: Mapping[str, Array]) -> None:
    buffer = io.BytesIO()
    suffix = path.suffix.lower()
    if suffix in (".npy", ".png") and len(arrays) != 1:
        raise UserError(f"a {suffix} file requires exactly one array, got {len(arrays)}; use a .npz file")
    if suffix == ".npy":
        np.save(buffer, next(iter(arrays.values())))
    elif suffix == ".png":
        buffer.write(encode_png(*next(iter(arrays.items()))))
    else:
        # Not np.savez, whose parameters would collide with outputs named `file`.
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    write_atomically(path, buffer.getvalue())
