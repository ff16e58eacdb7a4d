#!/bin/sh
# `install.sh rocm|cuda FOLDER`, from the repository's root: install Core into a new environment
# that is layered over python3's. It writes nothing there, so torch, Triton and aiter stay as they are.
set -eu
platform=$1 environment=$2

python3 -m venv --without-pip "$environment"
python3 requirements/overlay.py "$environment"
# By path, so that pip never looks one of our names up. It fails sooner than leave a pin in kept.txt.
"$environment/bin/python" -m pip install --no-cache-dir --constraint "$environment/kept.txt" \
    . ./plugins/triton_kernels "./plugins/$platform" ./plugins/quant_fp ./plugins/models_deepseek
"$environment/bin/core" plugins
