#!/usr/bin/env bash
# Checks the CUDA back end on this machine's GPU, then benchmarks it.
#
#   scripts/check_gpu.sh [--build FOLDER] [tests] [portable] [laptop] [parity] [sanitizers] [benchmark]
#
# Without steps it runs them all. `portable` and `laptop` run the code of the targets in $PTX, such
# as "75 80 89 90". On a GPU with much memory, JOBS=8 runs that many tests at once.
#
# It builds and installs what it needs, unless --build names a CMake build made with
# -DWARPFUSE_PYTHON=ON -DWARPFUSE_TESTS=ON. Then FOLDER-80 and its like must be made as in
# build_portable, and $PYTHON must have the packages of the "test" extra.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

jobs=${JOBS:-1}
targets=${PTX:-80}

# run_gtest PROGRAM FILTER
run_gtest() {
  "$build/tests/$1" --gtest_brief=1 --gtest_filter="$2"
}

# run_shards PROGRAM FILTER
run_shards() {
  seq 0 $((jobs - 1)) | xargs -P "$jobs" -I @ env GTEST_TOTAL_SHARDS="$jobs" GTEST_SHARD_INDEX=@ \
    "$build/tests/$1" --gtest_brief=1 --gtest_filter="$2"
}

check_tests() {
  run_shards test_cuda '-*Memory*'
  run_shards test_backend '*cuda*-*Exceed32Bit*'
  run_shards test_runtime '*cuda*'
  # These run alone, since they watch the GPU's free memory or take most of it
  run_gtest test_cuda '*Memory*'
  run_gtest test_backend '*Exceed32Bit*cuda*'
}

# The PTX that is meant for other GPUs, assembled for this one. The driver could do that too, but
# takes minutes on one core.
build_portable() {
  local own
  own=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader --id=0 | tr -d .)
  build=$build-$1 CUDAARCHS=$1-virtual CUDAFLAGS=-gencode=arch=compute_$1,code=sm_$own \
    build_wheel WARPFUSE_TESTS=ON >&2
}

# check_target TARGET
check_target() (
  $prebuilt || build_portable "$1"
  build=$build-$1
  "$build/warpfuse-cli" info | grep "kernels for sm_$1"
  "$build/warpfuse-cli" check
  check_tests
)

check_portable() {
  local target
  for target in $targets; do check_target "$target"; done
}

check_laptop() (
  export WARPFUSE_MULTIPROCESSORS=20 WARPFUSE_MEMORY_MB=6000
  for target in $targets; do
    WARPFUSE_SHARED_KB=$((target == 75 ? 64 : 99)) check_target "$target"
  done
)

check_parity() {
  local alone=tests/python/test_process.py # which watches the GPU's free memory
  "$python" -m pytest -q -m gpu $alone
  "$python" -m pytest -q -m gpu --ignore $alone --numprocesses "$jobs" --dist loadfile
}

# sanitize "TOOL ..." COMMAND ... starts a run under each tool, once fewer than $jobs are running.
sanitize() {
  local tool
  for tool in $1; do
    if ((running < jobs)); then ((++running)); else wait -n; fi
    compute-sanitizer --error-exitcode 1 --report-api-errors no --tool "$tool" "${@:2}" &
  done
}

# sanitize_gtest "TOOL ..." PROGRAM FILTER
sanitize_gtest() {
  sanitize "$1" "$build/tests/$2" --gtest_brief=1 --gtest_filter="$3"
}

check_sanitizers() (
  export WARPFUSE_SPIN_SECONDS=600
  running=0
  gpt2=$("$python" -c 'import warpfuse; print(warpfuse.download("openai-community/gpt2"))')
  sanitize_gtest racecheck test_cuda '*TinyGpu'
  sanitize "racecheck memcheck synccheck" "$build/warpfuse-cli" generate "$gpt2" Once --device cuda --max-tokens 2
  for shape in qwen3.5-0.8b gemma-4-e2b granite-3.1-1b-a400m; do
    sanitize "memcheck synccheck" "$build/warpfuse-cli" bench --shape $shape --device cuda \
      --precision int4 --prompt 70 --steps 2 --runs 1 --batch 1,3,9
  done
  # Without its cache, each of PyTorch's tensors is an allocation with bounds of its own.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 sanitize memcheck --kernel-name kns=warpfuse \
    "$python" -m pytest -q -m gpu tests/python/test_ops{,_attention}.py -k 'not bf16 and not trains'
  sanitize_gtest "memcheck initcheck synccheck" test_cuda '*StepsAllocateNothing:*FitsIn*'
  sanitize_gtest "memcheck racecheck" test_cuda '*OfNormedInputs/int8'
  sanitize_gtest "memcheck racecheck" test_backend 'Stages.Prompt/cuda_bf16_head80'
  sanitize_gtest "memcheck racecheck" test_backend 'States.ASequenceGoesOn*/cuda_fp16_deltaodd:Stages.FirstGenerated*/cuda_bf16_gemma4'
  sanitize_gtest memcheck test_backend '*Stages.*/cuda_fp16*_oddwidths:*Cuts.GeneratedRow*/cuda_fp16*_oddwidths:*/cuda_*_head80'
  sanitize_gtest memcheck test_backend '*Fp8Cache.Matches*cuda_bf16*'
  sanitize_gtest memcheck test_backend 'Experts.*/cuda_bf16*_oddmoe'
  sanitize_gtest memcheck test_cuda '*StoredWeights*'
  sanitize_gtest memcheck test_runtime '*Drafters.AGpuGivesTheLogits*/cuda:*AlwaysRight/cuda'
  while ((running-- > 0)); do wait -n; done
)

check_benchmark() {
  local shape precision
  for shape in gpt2 llama-3.2-1b llama-3.1-8b; do
    warpfuse bench --shape $shape --device cuda
    warpfuse bench --shape $shape --device cuda --temperature 0.8 --top-p 0.95
    for precision in int8 fp8 int4; do
      warpfuse bench --shape $shape --device cuda --precision $precision
    done
  done
  for shape in qwen3.5-9b gemma-4-e4b qwen3-30b-a3b; do
    warpfuse bench --shape $shape --device cuda --precision int4
  done
  warpfuse bench --shape llama-3.1-8b --device cuda --precision int4 --draft-model dspark --speculate 7
  warpfuse bench --shape llama-3.1-8b --device cuda --prompt 2048
  warpfuse bench --shape llama-3.1-8b --device cuda --prompt 2048 --prefix-cache
}

warpfuse() {
  "$python" -m warpfuse "$@"
}

if [[ ${1:-} == --build ]]; then
  build=$(cd "${2:?--build needs a folder}" && pwd)
  export PYTHONPATH=$build/python
  prebuilt=true
  shift 2
else
  prebuilt=false
  require_headers gtest/gtest.h:libgtest-dev gmock/gmock.h:libgmock-dev
  build_and_install "[test]" WARPFUSE_TESTS=ON
  python=$venv/bin/python
fi
cd "$root"

(($# > 0)) || set -- tests portable laptop parity sanitizers benchmark
for step; do
  declare -F "check_$step" >/dev/null || {
    echo "There is no step \"$step\". The steps are tests, portable, laptop, parity, sanitizers and benchmark." >&2
    exit 2
  }
done

# Without a GPU, or on Hopper without its own kernels, tests would skip and pass. These fail, and say why.
machine=$(warpfuse info --device cuda)
if [[ $machine == *'(sm_90)'* ]]; then
  warpfuse bench --shape gpt2 --device cuda --prefill fp8 --runs 1 --steps 1 >/dev/null
fi
warpfuse check
for step; do
  printf '\n== %s (at %d s)\n' "$step" "$SECONDS"
  "check_$step"
done
printf '\n== Passed (at %d s)\n' "$SECONDS"
