#!/usr/bin/env bash
# Builds .cache/openenv: OpenEnv, with the hundred packages that it brings, at versions that agree with ours.
set -euo pipefail
# shellcheck source=.ci/env/common.sh
source "$(dirname "$0")/common.sh"

venv=.cache/openenv
inputs=$(fingerprint .ci/env/openenv.sh constraints.txt .venv/pyvenv.cfg)
is_ready "$venv" "$inputs" && exit

.venv/bin/python -m venv --clear --without-pip "$venv"
uv pip install --python "$venv" --constraint constraints.txt openenv==0.10.0
printf '%s\n' "$(site_of .venv)" "$PWD" >"$(site_of "$venv")/prime_megatron.pth"
echo "$inputs" >"$venv/ready"
