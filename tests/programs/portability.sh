#!/usr/bin/env bash
# Installs the committed tree in several ways, outside the checkout, and tests each installation.
# Usage: portability.sh [oldest] [newest] [clang] [x86] [pytorch]
#
# Written for Debian on x86-64, with clang and qemu-user. wheels/test.sh has the other systems.
# OLDEST and NEWEST name the two Pythons. WORK names a folder to keep, so that a rerun builds less.
# TORCH lists PyTorch's versions, each of which takes about 6 GB while it is tested.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
if [ -z "${WORK:-}" ]; then
  WORK=$(mktemp -d)
  trap 'rm -rf "$WORK"' EXIT
fi
cd "$WORK"
version=$(cat "$checkout/.python-version")
OLDEST=${OLDEST:-python$version}
unset PYTHONPATH
export SKBUILD_CMAKE_DEFINE=FASTRNN_WERROR=ON PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
export FASTRNN_CUDA=OFF FASTRNN_NO_EMULATOR=1

test_tools=(pytest hypothesis)
# What needs only NumPy. The last few look at the process itself, which an emulator distorts.
emulated=(kernels/test_{accuracy,int8,layers,losses,narrow,options}.py)
native=("${emulated[@]}" api/test_{calls,errors}.py kernels/test_{extremes,padding}.py
  runtime/test_{plans,threads,lifetime,limits,process}.py)

# check PYTHON SELECTION FILE...
check() {
  local python=$1 selection=$2 files=("${@:3}")
  "$python" -c 'import sys, numpy; print("Python", sys.version.split()[0], "NumPy", numpy.__version__)'
  "$python" -m fastrnn
  "$python" -m pytest -q -p no:cacheprovider -k "$selection" "${files[@]/#/$checkout/tests/}"
}

# install NAME PYTHON REQUIREMENT...
install() {
  [ -e "$1/installed" ] && return
  "$2" -m venv "$1"
  "$1/bin/pip" install "${@:3}" "${test_tools[@]}"
  touch "$1/installed"
}

# script FILE COMMAND...
script() {
  printf '#!/bin/sh\nexec %s "$@"\n' "${*:2}" >"$1"
  chmod +x "$1"
}

install_oldest() {
  local numpy
  numpy=$(sed -n 's/^dependencies = .*numpy>=\([0-9.]*\).*/\1/p' "$checkout/pyproject.toml")
  install oldest "$OLDEST" "numpy==$numpy" "git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"
}

unpack_sdist() {
  install tools "$OLDEST" build cmake ninja pybind11
  [ -d source ] && return
  git clone -q "$checkout" clone
  tools/bin/python -m build --sdist --outdir . clone >/dev/null
  mkdir source
  tar -xf fastrnn-*.tar.gz -C source --strip-components 1
}

oldest() {
  install_oldest
  check oldest/bin/python "not pytorch" "${native[@]}"
}

newest() {
  unpack_sdist
  install newest "${NEWEST:-python3.15}" fastrnn-*.tar.gz
  check newest/bin/python "not pytorch" "${native[@]}"
}

clang() {
  unpack_sdist
  CXX=clang++ install clang "$OLDEST" --no-cache-dir fastrnn-*.tar.gz
  check clang/bin/python "not pytorch" "${native[@]}"
}

# An instruction above the model's level would end the process. NumPy itself needs SSE4.2.
x86() {
  install_oldest
  for pair in Nehalem:baseline SandyBridge:baseline Haswell:avx2; do
    script "${pair%:*}" qemu-x86_64 -cpu "${pair%:*},check=off" "$WORK/oldest/bin/python"
    "./${pair%:*}" -c "import fastrnn; assert fastrnn.build_info()['isa'] == '${pair#*:}'"
  done
  check ./Nehalem "not million" "${emulated[@]}"
  # QEMU 7.2 misreads a gather in NumPy's own AVX2 tanh.
  NPY_DISABLE_CPU_FEATURES="AVX2 FMA3" check ./Haswell "avx2" "${emulated[@]}"
}

# The oldest PyTorch that the package allows and a recent one, on the CPU and on the emulator.
pytorch() {
  unpack_sdist
  make -s -C source emulator BUILD_PYTHON="$WORK/tools/bin/python"
  [ -e fastrnn-*.whl ] || tools/bin/pip wheel --no-deps fastrnn-*.tar.gz
  local oldest version
  oldest=$(sed -n 's/^torch = ."torch>=\([0-9.]*\).*/\1/p' "$checkout/pyproject.toml")
  for version in ${TORCH:-$oldest 2.14.1}; do
    install "torch-$version" "$OLDEST" --no-compile "torch==$version" expecttest fastrnn-*.whl
    FASTRNN_NO_EMULATOR=0 FASTRNN_EMULATOR_PATH=$WORK/source/tests/emulator \
      check "torch-$version/bin/python" "" pytorch
    rm -r "torch-$version"
  done
}

[ $# = 0 ] && set -- oldest newest clang x86 pytorch
for part in "$@"; do
  echo "== $part"
  "$part"
done
