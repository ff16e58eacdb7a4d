#!/bin/sh
# `[AITER=WHEEL|none] sh aiter.sh ENVIRONMENT` adds AMD's kernel library to an environment that has
# a kept.txt, unless it sees one already. Core serves without aiter, so only a named one must install.
set -eu
environment=$1
# The commit whose signatures and kernel tables plugins/rocm was written against.
pinned="amd-aiter @ git+https://github.com/ROCm/aiter@e4048607a535ace3a2b51ded31b1c8c2d45c0879"

install() {
    # Without this variable, aiter's setup.py replaces Triton.
    AITER_USE_SYSTEM_TRITON=1 "$environment/bin/python" -m pip install --quiet \
        --disable-pip-version-check --constraint "$environment/kept.txt" "$1"
}

if [ "${AITER:-none}" != none ]; then
    install "$AITER"
    exit
elif "$environment/bin/python" -c 'import importlib.util as u; exit(not u.find_spec("aiter"))'; then
    exit
elif [ "${AITER:-}" = none ]; then
    reason="AITER=none"
elif ! PATH=$PATH:${ROCM_PATH:-/opt/rocm}/bin command -v hipcc >/dev/null; then
    reason="it builds its kernels with hipcc, and there is none"
elif install "$pinned"; then
    exit
else
    reason="pip could not build it"
fi
echo "aiter is not installed: $reason. Without it, MLA, experts and fp8 run slower on Triton alone." \
    "To add it, install ROCm's compiler or name a wheel with AITER=." >&2
