#!/usr/bin/env bash
# Builds and installs the wheel, then runs the C++ and the Python tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

require_headers gtest/gtest.h:libgtest-dev gmock/gmock.h:libgmock-dev
build_and_install "[test]" WARPFUSE_TESTS=ON

PATH=$build_venv/bin:$PATH ctest --test-dir "$build" --output-on-failure --no-tests=error
"$venv/bin/python" -m pytest "$@"
