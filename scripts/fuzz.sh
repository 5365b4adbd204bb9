#!/usr/bin/env bash
# Fuzzes the targets named, or all of them, one at a time under AddressSanitizer and
# UndefinedBehaviorSanitizer. Each gets FUZZ_SECONDS of processor time, 600 by default. It installs
# what it needs on Debian or Ubuntu.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

llvm=${LLVM_VERSION:-19}
for need in "clang++-$llvm:clang-$llvm" "llvm-cov-$llvm:llvm-$llvm" cmake:cmake ninja:ninja-build; do
  command -v "${need%:*}" >/dev/null || install_system_packages "${need#*:}"
done
export CXX=clang++-$llvm
require_headers fuzzer/FuzzedDataProvider.h:"libclang-rt-$llvm-dev" \
  nlohmann/json.hpp:nlohmann-json3-dev pcre2.h:libpcre2-dev

folder=$root/build-fuzz
cmake -S . -B "$folder" -G Ninja -DWARPFUSE_CUDA=OFF -DWARPFUSE_FUZZ=ON -DCMAKE_CXX_FLAGS_RELEASE=-O1
cmake --build "$folder" --target fuzzer

# Every input is written to a file, so memory serves best.
TMPDIR=$(mktemp -d -p /dev/shm || mktemp -d)
trap 'rm -rf "$TMPDIR"' EXIT
export TMPDIR

# The sources whose coverage each target reports.
declare -A sources=(
  [safetensors]="engine/checkpoint/safetensors.cpp engine/core/json*.cpp"
  [config]="engine/checkpoint/*config.cpp engine/checkpoint/rope.cpp engine/checkpoint/families"
  [tokenizer]="engine/text"
  [text]="engine/core/text_file.cpp engine/core/utf8.h engine/text/nfc.cpp engine/text/bpe.cpp
          engine/text/detokenizer.cpp engine/text/stop_strings.cpp"
  [layouts]="engine/checkpoint/quantized"
  [gguf]="engine/checkpoint/gguf"
)

(($# > 0)) || set -- safetensors config tokenizer text layouts gguf
for target; do
  echo "== $target"
  corpus=$folder/corpus/$target log=$folder/$target.log
  longest=2048 # bytes of an input
  [[ $target != gguf ]] || longest=4096
  export LLVM_PROFILE_FILE=$folder/$target.profraw
  fuzzer=("$folder/fuzzer" --target="$target" -artifact_prefix="$folder/$target-" "$corpus")
  "${fuzzer[@]}" --seeds="$corpus" --cpu-seconds="${FUZZ_SECONDS:-600}" -max_len="$longest" -timeout=30 \
    -mutate_depth=2 -malloc_limit_mb=256 -print_final_stats=1 &>"$log" || { tail -n 60 "$log"; exit 1; }
  grep '^stat::' "$log"

  "${fuzzer[@]}" -runs=0 2>&1 | grep DONE
  "llvm-profdata-$llvm" merge -o "$folder/$target.profdata" "$LLVM_PROFILE_FILE"
  # shellcheck disable=SC2086 # the sources are patterns
  "llvm-cov-$llvm" report "$folder/fuzzer" -instr-profile="$folder/$target.profdata" \
    ${sources[$target]} | awk '/%/ { printf "%-24s %8s of %4d lines, %8s of %4d branches\n", $1, $10, $8, $13, $11 }'
done
