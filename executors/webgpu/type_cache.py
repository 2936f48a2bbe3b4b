"""Fills cffi's private cache of parsed C types for wgpu's header.

cffi parses each new type string together with all the header's typedefs, which takes about 10 ms. Opening a device
and running a kernel uses about 30 of them.
"""

from wgpu.backends.wgpu_native._ffi import ffi


def preparse_types() -> None:
    """Cache `T`, `T *` and `T[]` for each typedef `T`, by parsing them as the parameters of one function type."""
    typedef_names, _, _ = ffi.list_types()
    names = [name for name in typedef_names if not name.startswith("WGPUProc")]  # these are unused function pointers
    parameters = ", ".join(f"{name} *, {name}(*)[]" for name in names)
    parameter_types = ffi.typeof(f"void(*)({parameters})").args
    for name, pointer, array_pointer in zip(names, parameter_types[::2], parameter_types[1::2], strict=True):
        for declaration, c_type in {name: pointer.item, f"{name} *": pointer, f"{name}[]": array_pointer.item}.items():
            ffi._parsed_types[declaration] = (c_type, False)  # False: it is not a bare function type
