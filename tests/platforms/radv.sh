#!/bin/bash
# Compiles the bundled models' shaders for an AMD Radeon RX 6800, on RADV's null device. Nothing executes.
# Arguments are further models. It needs root, mmdebstrap, and the .venv that tests/run creates.
set -euo pipefail
source "$(dirname "$0")/debian_root.sh"

run_once linux-packages install_packages --python-version 3.13
for subgroup_size in 32 64; do
    run_in_root LD_PRELOAD=libamdgpu_noop_drm_shim.so AMDGPU_GPU_ID=navi21 \
        VK_DRIVER_FILES=/usr/share/vulkan/icd.d/radeon_icd.json \
        RADV_DEBUG=shaderstats,nocache RADV_PERFTEST="$([ $subgroup_size = 64 ] || echo cswave32)" \
        PYTHONPATH=/data/linux-packages PYTHONPYCACHEPREFIX=/data/bytecode \
        python3 -m tests.platforms.compile_for_radv $subgroup_size "$@"
done
