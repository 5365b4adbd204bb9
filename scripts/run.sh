#!/usr/bin/env bash
# Runs the warpfuse command of this checkout, building it first if it is missing or out of date:
#
#   scripts/run.sh generate openai-community/gpt2 "The transformer architecture was introduced"
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

if ! is_up_to_date; then
  options=(WARPFUSE_TESTS=OFF)
  if [[ -z ${WARPFUSE_CUDA:-} ]] && ! has_gpu; then
    echo "There is no NVIDIA GPU, so this builds for the CPU only. WARPFUSE_CUDA=ON adds CUDA." >&2
    options+=(WARPFUSE_CUDA=OFF)
  fi
  build_and_install "" "${options[@]}"
fi
if [[ ${1:-} =~ ^(serve|batch)$ ]] && ! "$venv/bin/python" -c 'import fastapi, prometheus_client, uvicorn' 2>/dev/null; then
  "$venv/bin/pip" install --quiet "$(echo "$build"/dist/*.whl)[serve]" >&2
fi
exec "$venv/bin/warpfuse" "$@"
