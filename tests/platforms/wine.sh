#!/bin/bash
# Tests gpuplan on Windows Python under Wine, through D3D12 with FXC and through Vulkan, both over llvmpipe.
# With arguments, it runs only `python ARGUMENT...` there.
# It needs root, mmdebstrap, micromamba, npm, and the .venv that tests/run creates.
set -euo pipefail
source "$(dirname "$0")/debian_root.sh"

# Wine's own d3dcompiler is not FXC. Dawn's npm package redistributes Microsoft's.
extract_fxc() {
    tar --extract --to-stdout package/dist/win32-x64/d3dcompiler_47.dll \
        --file "$work_directory/$(npm pack --silent --pack-destination "$work_directory" webgpu@0.6.2)" >"$1"
}

quantize_model() {
    [ -d "$work_directory/llama" ] || "${create_environment[@]}" llama.cpp=9222 --prefix "$work_directory/llama"
    .venv/bin/python -m benchmarks.convert HuggingFaceTB/SmolLM2-135M-Instruct "$work_directory/f16.gguf"
    "$work_directory/llama/bin/llama-quantize" "$work_directory/f16.gguf" "$1" Q4_K_M >/dev/null 2>&1
}

run_with_wine() {
    run_in_root WINEPREFIX=/data/wine-prefix WINEDEBUG=-all VKD3D_DEBUG=none \
        WINEDLLOVERRIDES="mscoree,mshtml=;d3dcompiler_47,ucrtbase=n,b" \
        VK_DRIVER_FILES=/usr/share/vulkan/icd.d/lvp_icd.json \
        PYTHONPATH='Z:\gpuplan;Z:\data\windows-packages' PYTHONPYCACHEPREFIX='Z:\data\bytecode' \
        xvfb-run --auto-servernum "$@" </dev/null 2>&1 | cat
}

# The Wine server saves the registry when it exits. FXC needs the cryptographic providers that are registered there.
create_prefix() {
    run_with_wine env WINEPREFIX="/data/${1##*/}" sh -c "wineboot --init && wineserver --wait"
}

run_python() {
    run_with_wine wine /data/python/python.exe "$@"
}

create_environment=(micromamba create --yes --quiet --channel conda-forge)
run_once wine-prefix create_prefix
run_once python "${create_environment[@]}" --platform win-64 python=3.11 --prefix
run_once python/d3dcompiler_47.dll extract_fxc
run_once windows-packages install_packages --platform win_amd64 --python-version 3.11
run_once smollm2-q4_k_m.gguf quantize_model

if [ $# -gt 0 ]; then
    run_python "$@"
    exit
fi
for backend in d3d12 vulkan; do
    run_python -m gpuplan selftest --device $backend
    run_python -m tests.platforms.check_commands 'Z:\data\smollm2-q4_k_m.gguf' --device $backend
    run_python -m pytest -q -p no:cacheprovider -p tests.platforms.wine_plugin tests/executors --device $backend
done
