# shellcheck shell=bash
# Sourced by the scripts that build test environments.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
cache=${PRIME_MEGATRON_CACHE:-$HOME/.cache/prime-megatron}
mkdir -p .cache "$cache"

# fingerprint FILE...: changes with the files, and with the clone's place, which a virtual environment remembers.
fingerprint() {
    { pwd && cat .ci/env/common.sh "$@"; } | sha256sum | cut -d' ' -f1
}

# is_ready FOLDER FINGERPRINT: whether a build of FOLDER from the same inputs ran to its end.
is_ready() {
    [[ -f $1/ready && $(<"$1/ready") == "$2" ]]
}

# site_of VENV: the folder of its packages.
site_of() {
    "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'
}

uv() {
    if [[ ! -x .cache/uv/bin/uv ]]; then
        .venv/bin/python -m pip install --quiet --upgrade --target .cache/uv uv==0.13.15
    fi
    UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-300} .cache/uv/bin/uv --quiet "$@"
}

# apt_install PACKAGE...: installs the missing ones.
apt_install() {
    local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}
