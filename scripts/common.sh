# Set-up that the shell scripts and .ci/run share. They source this file.
#
# It builds the wheel that `pip install .` would, but keeps the build environment and the build
# folder, so that a later build compiles only what changed. All it prints goes to standard error.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python3}
venv=$root/.venv              # warpfuse, and what it needs to run and be tested
build_venv=$root/.venv-build  # build requirements, kept apart since the PCRE2 wheel litters its root
build=$root/build-wheel

has_header() {
  "${CXX:-c++}" -E -x c++ - &>/dev/null <<SOURCE
#if !__has_include(<$1>)
#error
#endif
SOURCE
}

# As the engine tells, or by nvidia-smi, since a machine may lack the device file until that runs.
has_gpu() {
  [[ -e /dev/nvidiactl || -e /usr/lib/wsl/lib/libcuda.so.1 ]] || nvidia-smi --list-gpus &>/dev/null
}

# Installs Debian packages if that needs no password, and otherwise prints the command and exits.
install_system_packages() {
  (($# > 0)) || return 0
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || as_root=(sudo --non-interactive "${as_root[@]}")
  if ! { command -v apt-get && "${as_root[@]}" true; } &>/dev/null; then
    echo "System packages are missing. On Debian or Ubuntu, run: sudo apt-get install $*" >&2
    exit 1
  fi
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" apt-get install -qq --no-install-recommends "$@" >&2
}

# require_headers HEADER:PACKAGE ...
require_headers() {
  local need missing=()
  for need; do
    has_header "${need%:*}" || missing+=("${need##*:}")
  done
  install_system_packages "${missing[@]}"
}

prepare_environments() {
  local folder headers
  command -v "$python" >/dev/null || install_system_packages python3
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || {
    echo "warpfuse needs Python 3.10 or later. Set PYTHON to one." >&2
    exit 1
  }
  "$python" -c 'import ensurepip' 2>/dev/null || install_system_packages python3-venv
  headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  [[ -f $headers/Python.h ]] || install_system_packages python3-dev
  require_headers span:g++
  for folder in "$venv" "$build_venv"; do
    "$folder/bin/pip" --version &>/dev/null || "$python" -m venv --clear "$folder"
  done
  "$venv/bin/pip" install --quiet 'pip>=26'  # twice as fast as the one that Python 3.11 brings
}

install_build_requirements() {
  "$build_venv/bin/pip" install --quiet build
  "$build_venv/bin/python" - "$root" <<'PYTHON'
import subprocess, sys, build

def install(requirements):
    if requirements:
        subprocess.check_call([sys.executable, "-m", "pip", "install", "--quiet", *requirements])

project = build.ProjectBuilder(sys.argv[1])
install(project.build_system_requires)
install(project.get_requires_for_build("wheel"))  # CMake, Ninja and nvcc, where they are needed
PYTHON
}

# Changes whenever the installed package may be out of date.
fingerprint() {
  (
    cd "$root"
    echo "$root ${WARPFUSE_CUDA:-} ${CUDAARCHS:-} ${CUDAFLAGS:-} $(has_gpu && echo gpu)"
    find CMakeLists.txt pyproject.toml bindings cmake cuda engine include python \
      -name __pycache__ -prune -o -type f -printf '%p %s %T@\n' | sort
  ) | cksum
}

is_up_to_date() {
  [[ -f $venv/fingerprint && $(<"$venv/fingerprint") == "$(fingerprint)" ]]
}

# build_wheel [CMAKE_VARIABLE=VALUE ...] leaves one wheel in $build/dist.
build_wheel() {
  prepare_environments
  install_build_requirements
  rm -rf "$build/dist"
  PATH=$build_venv/bin:$PATH python -m build --wheel --no-isolation --outdir "$build/dist" \
    -Cbuild-dir="$build" -Ccmake.define.CMAKE_CUDA_FLAGS="${CUDAFLAGS:-}" \
    -Ccmake.define.CMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-}" "${@/#/-Ccmake.define.}" "$root"
}

# build_and_install EXTRAS [CMAKE_VARIABLE=VALUE ...], with EXTRAS such as "[test]" or "".
# Most modules of the extras are never imported, so each is compiled only when it first is.
build_and_install() {
  local extras=$1 sources wheel
  shift
  sources=$(fingerprint)
  rm -f "$venv/fingerprint"
  build_wheel "$@"
  wheel=$(echo "$build"/dist/*.whl)
  "$venv/bin/pip" install --quiet --force-reinstall --no-deps "$wheel"
  "$venv/bin/pip" install --quiet ${extras:+--no-compile} "$wheel$extras"
  echo "$sources" >"$venv/fingerprint"
} >&2 </dev/null

# run_ctest BUILD_FOLDER
run_ctest() {
  PATH=$build_venv/bin:$PATH ctest --test-dir "$1" --output-on-failure --no-tests=error --timeout 1800 \
    --parallel "$(nproc)" --output-log "$1/ctest.log"
  echo "The slowest, in seconds:"
  sed -En 's/.* Test +#[0-9]+: (.*[^. ]) \.* +Passed +([0-9.]+) sec$/\2 \1/p' "$1/ctest.log" |
    sort -rn | sed -n 1,10p
}
