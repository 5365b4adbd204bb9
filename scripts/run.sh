#!/usr/bin/env bash
# Runs the warpfuse command of this checkout, building it first if it is missing or out of date:
#
#   scripts/run.sh generate openai-community/gpt2 "The transformer architecture was introduced"
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

is_up_to_date || build_and_install "" WARPFUSE_TESTS=OFF
exec "$venv/bin/warpfuse" "$@"
