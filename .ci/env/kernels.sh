#!/usr/bin/env bash
# Builds .cache/kernels: the packages of .venv, with Triton, flash-linear-attention and TransformerEngine's Python added.
set -euo pipefail
# shellcheck source=.ci/env/common.sh
source "$(dirname "$0")/common.sh"

venv=.cache/kernels
inputs=$(fingerprint .ci/env/kernels.sh .venv/pyvenv.cfg)
is_ready "$venv" "$inputs" && exit

.venv/bin/python -m venv --clear --without-pip "$venv"
uv pip install --python "$venv" --no-deps triton==3.7.1 fla-core==0.6.2 einops==0.8.2
# TransformerEngine cannot be imported without CUDA, so it stays off the path; the tests load its Triton parts.
uv pip install --python "$venv" --no-deps --target "$venv/sources" transformer-engine==2.20.2
printf '%s\n' "$(site_of .venv)" "$PWD" >"$(site_of "$venv")/prime_megatron.pth"
echo "$inputs" >"$venv/ready"
