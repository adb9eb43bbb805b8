#!/usr/bin/env bash
# Installs SLURM from the system's packages. tests/slurm starts a cluster of its own from them.
set -euo pipefail
# shellcheck source=.ci/env/common.sh
source "$(dirname "$0")/common.sh"

apt_install slurmctld slurmd slurm-client munge iproute2 util-linux
