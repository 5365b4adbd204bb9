#!/usr/bin/env bash
# Builds a manylinux wheel in dist/ that needs only the driver, for all supported GPUs or for those
# that CUDAARCHS names. auditwheel tags it for the oldest systems on which it can run.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# It starts afresh, since a kept folder would also keep its Python and its compilers.
build=$root/build-manylinux
venv=$build/venv build_venv=$build/venv
rm -rf "$build"

CUDAARCHS=${CUDAARCHS:-"75-real;80-real;90a-real;80-virtual"}
command -v "${CUDACXX:-nvcc}" >/dev/null || export WARPFUSE_CUDA=ON # pip then fetches nvcc
build_wheel WARPFUSE_CUDA=ON

"$venv/bin/pip" install --quiet 'auditwheel>=6.4' patchelf
PATH=$venv/bin:$PATH auditwheel repair --wheel-dir "$root/dist" "$build"/dist/*.whl
