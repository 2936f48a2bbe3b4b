# Sourced by wine.sh and radv.sh. It keeps a private Debian root with Wine 10 and Mesa 25 in $work_directory.
# Each setup step is skipped if its result exists, so delete the directory to start again.
cd "$(dirname "$0")/../.."
work_directory=$(realpath -m "${GPUPLAN_PLATFORM_DIRECTORY:-$HOME/.cache/gpuplan-platforms}")
mkdir -p "$work_directory"

# run_once TARGET COMMAND...: unless TARGET exists, run COMMAND with a temporary path appended, and rename that.
run_once() {
    local target=$work_directory/$1
    shift
    [ -e "$target" ] || { rm -rf "$target.part" && "$@" "$target.part" && mv "$target.part" "$target"; }
}

# install_packages PIP_OPTION... DIRECTORY: install the dependencies of gpuplan and its tests for another Python.
install_packages() {
    # pip evaluates environment markers for this machine, so it would omit colorama, which Windows needs.
    .venv/bin/pip install --quiet --no-compile --only-binary :all: "${@:1:$#-1}" --target "${!#}" ".[test]" colorama
}

# run_in_root COMMAND...: run in the root, with the repository at /gpuplan and $work_directory at /data.
# The namespaces and /tmp are private, so no mount and no process outlives the command, and no two commands share
# a Wine server.
run_in_root() {
    unshare --mount --pid --kill-child bash -euc '
        root=$1/root
        mkdir -p "$root/gpuplan" "$root/data"
        mount --bind . "$root/gpuplan"
        mount --bind "$1" "$root/data"
        mount --rbind /dev "$root/dev"
        mount --rbind /sys "$root/sys"
        mount -t proc proc "$root/proc"
        mount -t tmpfs tmpfs "$root/tmp"
        chroot "$root" env --ignore-environment --chdir /gpuplan PATH=/usr/bin HOME=/root XDG_RUNTIME_DIR=/tmp "${@:2}"
        exit $?' bash "$work_directory" "$@"
}

run_once root mmdebstrap --variant=apt \
    --include=wine,wine64,mesa-vulkan-drivers,mesa-drm-shim,libvulkan1,xvfb,xauth,python3 trixie
