"""The preparsed C types are those that cffi parses itself."""

import pytest
from wgpu.backends.wgpu_native._ffi import ffi

from executors.webgpu.type_cache import preparse_types


@pytest.mark.parametrize("declaration", ["WGPUBufferDescriptor *", "WGPUAdapter[]", "WGPUBufferMapCallback"])
def test_preparsed_type_needs_no_parser_and_equals_parsed_type(monkeypatch, declaration):
    monkeypatch.setattr(ffi, "_parsed_types", {})
    expected = ffi.typeof(declaration)
    ffi._parsed_types.clear()
    preparse_types()
    monkeypatch.setattr(ffi, "_parser", None)
    assert ffi.typeof(declaration) is expected
