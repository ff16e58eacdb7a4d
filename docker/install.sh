#!/bin/sh
# `install.sh rocm|cuda FOLDER`, from the repository's root: install Core into a new environment
# that is layered over python3's. It writes nothing there, so torch, Triton and aiter stay as they are.
set -eu
platform=$1 environment=$2

python3 requirements/overlay.py "$environment"
# By path, so that pip never looks up one of our names. The constraint stops it replacing torch.
"$environment/bin/python" -m pip install --no-cache-dir --constraint "$environment/kept.txt" \
    . ./plugins/triton_kernels "./plugins/$platform" ./plugins/quant_fp ./plugins/quant_int \
    ./plugins/models_deepseek
[ "$platform" != rocm ] || sh requirements/aiter.sh "$environment"
"$environment/bin/core" plugins
