#!/usr/bin/env bash
# Writes the sdist and the wheels into dist/. docs/wheels.md says what it needs.
source "$(dirname "$0")/common.sh"

# One folder for all Pythons: only the bindings are compiled again.
compile() {
  local output=$1 tag=$2 suffix=$3 headers=$4
  python -m build --wheel --no-isolation --outdir "$output" "$checkout" \
    -Cbuild-dir="$work/$platform/objects" -Cwheel.tags="$abi-$abi-$tag" \
    -Ccmake.toolchain-file="$checkout/wheels/toolchains/$platform.cmake" \
    -Ccmake.python-hints=false -Ccmake.define.{FASTRNN_WERROR=ON,PYTHON_IS_DEBUG=OFF} \
    -Ccmake.define.{PYTHON_MODULE_EXTENSION="$suffix",Python_INCLUDE_DIR="$headers"} "${@:5}"
}

# auditwheel gives a wheel its manylinux tag only if it needs no newer symbol.
build_for_linux() {
  local processor=${tag#manylinux_2_28_} unchecked=$work/$platform/unchecked
  fetch_gcc
  rm -rf "$unchecked"
  PATH=$gcc/bin:$PATH compile "$unchecked" "linux_$processor" \
    ".cpython-${abi#cp}-$processor-linux-gnu.so" "$python/include/python$version"
  auditwheel repair --plat "$tag" --only-plat --wheel-dir "$dist" "$unchecked"/*.whl
}

build_wheel() {
  fetch_python
  export FASTRNN_CUDA=OFF
  case $platform in
    linux-64) FASTRNN_CUDA=ON build_for_linux ;;
    linux-aarch64) build_for_linux ;;
    win-64)
      compile "$dist" "$tag" ".$abi-$tag.pyd" "$python/include" \
        -Ccmake.define.Python_LIBRARY="$python/libs/python${abi#cp}.lib"
      ;;
    osx-arm64) compile "$dist" "$tag" ".cpython-${abi#cp}-darwin.so" "$python/include/python$version" ;;
  esac
  twine check --strict "$dist"/fastrnn-*-"$abi-$tag".whl
}

python -m build --sdist --no-isolation --outdir "$dist" "$checkout"
twine check --strict "$dist"/fastrnn-*.tar.gz
for_each_wheel build_wheel
