#!/usr/bin/env bash
# Builds .cache/image-stack: the Docker image's Python, torch and Megatron-Core, to test them on a CPU.
set -euo pipefail
# shellcheck source=.ci/env/common.sh
source "$(dirname "$0")/common.sh"

venv=.cache/image-stack
inputs=$(fingerprint .ci/env/image-stack.sh pyproject.toml docker/*.txt)
is_ready "$venv" "$inputs" && exit

find_python() {
    local candidate
    for candidate in python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python "$cache/python3.12/bin/python"; do
        "$candidate" -c 'import sys; print(sys.executable)' 2>/dev/null && return
    done
    if command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$cache/python3.12" --channel conda-forge python=3.12 >&2
        echo "$cache/python3.12/bin/python"
    else
        echo 3.12 # uv downloads it
    fi
}

uv venv --allow-existing --python "$(find_python)" "$venv"
uv pip install --python "$venv" --constraints docker/constraints.txt --overrides docker/overrides.txt \
    --requirements pyproject.toml hypothesis openai peft pytest pytest-xdist
# TransformerEngine cannot be imported without CUDA, so it stays off the path until the pretend device loads it.
# So does flash-linear-attention, which only a GPU run uses.
uv pip install --python "$venv" --constraints docker/constraints.txt --no-deps --target "$venv/transformer-engine" \
    transformer-engine einops fla-core
site=$(site_of "$venv")
pwd >"$site/prime_megatron.pth"
# Every rank of every test imports these. Compiling only what they use is much quicker than compiling everything.
env -u PYTHONDONTWRITEBYTECODE "$venv/bin/python" -W ignore -c \
    'import hypothesis, megatron.core, pytest, torch.distributed.run; from transformers import LlamaForCausalLM'
echo "$inputs" >"$venv/ready"
