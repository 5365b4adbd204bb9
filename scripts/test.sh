#!/usr/bin/env bash
# Builds and installs the wheel, then runs the C++ and the Python tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

require_headers gtest/gtest.h:libgtest-dev gmock/gmock.h:libgmock-dev
build_and_install "[test]" WARPFUSE_TESTS=ON

# Only the Python packers of AutoGPTQ and AutoAWQ are used, so the wheel's version of Python does not
# matter. They stay off the import path, and their tests are skipped if they cannot be installed.
export WARPFUSE_PACKERS=$venv/packers
install_packer() { "$venv/bin/pip" install --quiet --no-deps --target "$WARPFUSE_PACKERS" "$@" || true; }
[[ -d $WARPFUSE_PACKERS/auto_gptq ]] || install_packer --python-version 3.11 auto-gptq==0.7.1
[[ -d $WARPFUSE_PACKERS/awq ]] || install_packer --no-build-isolation autoawq==0.2.9

PATH=$build_venv/bin:$PATH ctest --test-dir "$build" --output-on-failure --no-tests=error \
  --parallel "$(nproc)"
env -u PYTHONDONTWRITEBYTECODE "$venv/bin/python" -m pytest "$@"
