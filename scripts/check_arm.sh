#!/usr/bin/env bash
# Cross-compiles the CPU back end for 64-bit Arm, and runs its tests under qemu-user. It installs
# what it needs on Debian or Ubuntu.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

require_headers gtest/gtest.h:libgtest-dev nlohmann/json.hpp:nlohmann-json3-dev pcre2.h:libpcre2-dev
for need in aarch64-linux-gnu-g++:g++-aarch64-linux-gnu qemu-aarch64:qemu-user cmake:cmake ninja:ninja-build; do
  command -v "${need%:*}" >/dev/null || install_system_packages "${need#*:}"
done

folder=$root/build-arm
cross=(-G Ninja -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
  -DCMAKE_UNITY_BUILD=ON -DCMAKE_INSTALL_PREFIX="$folder/prefix")

cmake -S /usr/src/googletest -B "$folder/googletest" "${cross[@]}"
cmake --build "$folder/googletest" --target install

# These suites do not link the tokenizer, so they need no PCRE2 for Arm.
cmake -S . -B "$folder" "${cross[@]}" -DWARPFUSE_CUDA=OFF -DWARPFUSE_TESTS=ON \
  -DWARPFUSE_PCRE2_LIBRARY=unused
cmake --build "$folder" --target test_cpu test_backend

# run_on PROCESSOR PROGRAM FILTER
run_on() {
  qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu "$1" "$folder/tests/$2" --gtest_brief=1 --gtest_filter="$3"
}

WARPFUSE_CPU_KERNELS=NEON run_on neoverse-n1 test_cpu '*'
WARPFUSE_CPU_KERNELS=NEON run_on neoverse-n1 test_backend '*Pages.*/cpu_fp16:Steps.*/cpu_fp16:*/cpu_fp16*_oddwidths-*LongContext*'
run_on cortex-a53 test_cpu 'CpuDevice.ThreadCount*' # it has no dot products, and must fall back
