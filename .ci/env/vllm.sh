#!/usr/bin/env bash
# Builds .cache/vllm: .venv's packages, and a vLLM that runs on an x86-64 CPU.
# The official wheel has CUDA ops only, so the CPU ops of its source archive are compiled and put beside them.
set -euo pipefail
# shellcheck source=.ci/env/common.sh
source "$(dirname "$0")/common.sh"

venv=.cache/vllm
requirements=.ci/env/vllm-requirements.txt
apt_install g++ libnuma-dev
inputs=$(fingerprint .ci/env/vllm.sh .ci/env/vllm_ops.py "$requirements" .venv/pyvenv.cfg)
is_ready "$venv" "$inputs" && exit

uv venv --clear --python .venv/bin/python "$venv"
uv pip install --python "$venv" --no-deps --requirements "$requirements"
site=$(site_of "$venv")
{ pwd && site_of .venv; } >"$site/prime_megatron.pth"

version=$(sed -n 's/^vllm==//p' "$requirements")
torch=$("$venv/bin/python" -c 'import importlib.metadata as m, sys; print(m.version("torch"), sys.version_info[:2])')
ops=$cache/vllm-$version-ops-$({ echo "$torch" && cat .ci/env/vllm_ops.py; } | sha256sum | cut -c1-16).so
if [[ ! -f $ops ]]; then
    echo "Compiling vLLM's CPU ops, once: a few minutes."
    build=$(mktemp -d)
    trap 'rm -rf "$build"' EXIT
    VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version "$venv/bin/python" -m pip download --quiet \
        --no-deps --no-build-isolation --no-binary vllm --dest "$build" "vllm==$version"
    tar -xf "$build/vllm-$version.tar.gz" -C "$build" --strip-components 1 "vllm-$version/csrc"
    "$venv/bin/python" .ci/env/vllm_ops.py "$build/csrc" "$ops.$$"
    mv "$ops.$$" "$ops"
fi
# vLLM picks a name by the processor's instruction sets. These ops need no more than AVX2.
for name in _C _C_AVX512 _C_AVX2; do
    cp --remove-destination "$ops" "$site/vllm/$name.abi3.so"
done

# Every rank of every test imports these. Compiling only what they use is much quicker than compiling everything.
env -u PYTHONDONTWRITEBYTECODE VLLM_TARGET_DEVICE=cpu VLLM_LOGGING_LEVEL=CRITICAL "$venv/bin/python" -W ignore -c \
    'import vllm.v1.engine.llm_engine, vllm.v1.worker.cpu_worker, vllm.model_executor.models.llama, megatron.core'
echo "$inputs" >"$venv/ready"
