#!/bin/sh
# `[PYTHON=python3] sh install.sh [FOLDER]` installs this bundle into FOLDER, by default ./core-env.
# That environment sees PYTHON's packages, torch among them, and writes nothing to them.
set -eu
bundle=$(cd "$(dirname "$0")" && pwd)
environment=${1:-core-env}
python=${PYTHON:-python3}

fail() {
    echo "install.sh: $*" >&2
    exit 1
}

(cd "$bundle" && sha256sum --check --quiet SHA256SUMS) || fail "The bundle is damaged. Copy it again."
found=$("$python" -c 'import platform as p; print("Python {}.{}".format(*p.python_version_tuple()), "on", p.machine())') ||
    fail "Cannot run $python. Name the Python that has torch with PYTHON=."
[ "$found" = "$(cat "$bundle/target")" ] ||
    fail "This bundle is for $(cat "$bundle/target"), and $python is $found. Name another with PYTHON=, or make the bundle again with PYTHON_VERSION= and ARCH=."

"$python" -c 'import os; exit([*map(int, os.confstr("CS_GNU_LIBC_VERSION")[6:].split("."))] < [2, 31])' ||
    fail "The bundle's wheels need glibc 2.31 or newer. Install it in a container with a newer base."

"$python" "$bundle/overlay.py" "$environment"

install() {
    set -- install --isolated --quiet --disable-pip-version-check --no-index --no-cache-dir "$@"
    [ -f "$bundle/pip.whl" ] && set -- "$bundle/pip.whl/pip" "$@" || set -- -m pip "$@"
    PIP_CONFIG_FILE=/dev/null "$environment/bin/python" "$@"
}
install --find-links "$bundle/wheels" --constraint "$environment/kept.txt" "$bundle"/wheels/core_llm*.whl ||
    fail "$python lacks a package that the bundle left out. Save the output of \`$python -m pip list --format=freeze\`, and make the bundle again with that file as HAVE=."
# pip would keep an earlier build that has the same version number.
install --no-deps --force-reinstall "$bundle"/wheels/core_llm*.whl
echo "Core is installed. Check this machine with: $environment/bin/core selftest --quick"
