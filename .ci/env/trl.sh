#!/usr/bin/env bash
# The environment in which `make bench` runs TRL: its own packages, over .venv's torch, so both sides use one build.
set -euo pipefail
cd "$(dirname "$0")/../.."
environment=.cache/trl
[ -e "$environment/installed" ] && exit

.venv/bin/python -m venv --clear "$environment"
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
.venv/bin/python -c "$packages" > "$("$environment/bin/python" -c "$packages")/project.pth"
"$environment/bin/python" -m pip install --quiet 'trl==1.20.*' torch==2.13.0
touch "$environment/installed"
