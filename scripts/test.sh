#!/usr/bin/env bash
# Builds and installs the wheel, then runs the C++ and the Python tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

require_headers gtest/gtest.h:libgtest-dev gmock/gmock.h:libgmock-dev
build_and_install "[test]" WARPFUSE_TESTS=ON

# These oracles ask for other versions of transformers, so they stay off the import path. Only their
# Python is used, so a wheel for any Python and platform will do.
export WARPFUSE_PACKERS=$venv/packers
install_packer() { "$venv/bin/pip" install --quiet --no-deps --target "$WARPFUSE_PACKERS" "$@"; }
[[ -d $WARPFUSE_PACKERS/auto_gptq ]] ||
  install_packer --python-version 3.11 --platform manylinux2014_x86_64 auto-gptq==0.7.1
[[ -d $WARPFUSE_PACKERS/awq ]] || install_packer --no-build-isolation autoawq==0.2.9
[[ -d $WARPFUSE_PACKERS/speculators ]] || install_packer speculators==0.9.0 hs-connectors==0.9.0

run_ctest "$build"

# A file's tests share their fixtures, so they stay together, and files keep their order. Workers
# would disturb each other on a GPU, and each needs gigabytes for its reference models.
workers=(--numprocesses "$(nproc)" --maxprocesses 4 --dist loadfile --no-loadscope-reorder)
has_gpu && workers=()
env -u PYTHONDONTWRITEBYTECODE "$venv/bin/python" -m pytest "${workers[@]}" "$@"
