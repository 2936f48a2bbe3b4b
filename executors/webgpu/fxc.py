"""Configures FXC, the shader compiler of D3D12, through wgpu-py's private cffi handle."""

import wgpu
from wgpu.backends.wgpu_native._api import GPU, GPUShaderModule, libf, to_c_string_view
from wgpu.backends.wgpu_native._ffi import ffi, lib
from wgpu.backends.wgpu_native._mappings import native_flags


def enumerate_adapters_without_optimizer() -> list[wgpu.GPUAdapter]:
    """Return the D3D12 adapters of a new instance, on which FXC skips its optimizer. The driver still runs its own.

    FXC's optimizer miscompiles a masked integer that is then multiplied or divided by a power of two. For
    example, `(2 * x + 3) % 4 * 8` becomes 8. It also takes most of the compile time. wgpu disables it only with the
    debug flag, which must not apply to the other back ends or depend on an application's own use of wgpu.
    """
    options = {
        "chain": {"sType": lib.WGPUSType_InstanceExtras},
        "backends": native_flags["InstanceBackend.DX12"],
        "flags": native_flags["InstanceFlag.Debug"],
        "dx12ShaderCompiler": lib.WGPUDx12Compiler_Fxc,
    }
    extras = ffi.new("WGPUInstanceExtras *", options)
    instance = lib.wgpuCreateInstance(
        ffi.new("WGPUInstanceDescriptor *", {"nextInChain": ffi.cast("WGPUChainedStruct *", extras)})
    )
    handles = ffi.new("WGPUAdapter[]", lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, ffi.NULL))
    lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, handles)
    lib.wgpuInstanceRelease(instance)  # each adapter holds a reference
    return list(map(GPU()._create_adapter, handles))


def create_module_without_loop_bounds(device: wgpu.GPUDevice, source: str) -> wgpu.GPUShaderModule:
    """Return a module with bounds checks, but without the counter with which wgpu ends an infinite loop.

    Those counters nearly double FXC's time.
    """
    code = to_c_string_view(source)
    wgsl = ffi.new("WGPUShaderSourceWGSL *", {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": code})
    descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.cast("WGPUChainedStruct *", wgsl)})
    checks = lib.WGPUShaderRuntimeChecks_BoundsChecks
    return GPUShaderModule("", libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, checks), device)
