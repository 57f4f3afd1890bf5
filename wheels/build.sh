#!/usr/bin/env bash
# Writes the sdist and the wheels into dist/. docs/wheels.md says what it needs.
source "$(dirname "$0")/common.sh"

# compile SUFFIX HEADERS SETTING...
# All Pythons share a folder, so that only the bindings are compiled again.
compile() {
  python -m build --wheel --no-isolation --outdir "$dist" "$checkout" \
    -Cbuild-dir="$work/$platform/objects" -Cwheel.tags="$abi-$abi-$tag" \
    -Ccmake.toolchain-file="$checkout/wheels/toolchains/$platform.cmake" \
    -Ccmake.python-hints=false -Ccmake.define.{FASTRNN_WERROR=ON,PYTHON_IS_DEBUG=OFF} \
    -Ccmake.define.{PYTHON_MODULE_EXTENSION="$1",Python_INCLUDE_DIR="$2"} "${@:3}"
}

build_for_linux() {
  fetch_gcc
  PATH=$gcc/bin:$PATH compile ".cpython-${abi#cp}-$1-linux-gnu.so" "$python/include/python$version"
  # The oldest tag that would be true. `repair` cannot be given a tag of another processor.
  auditwheel show --json "$wheel" | grep -E '"overall_tag": "manylinux_2_(1[0-9]|2[0-8])_'
}

build_wheel() {
  fetch_python
  export FASTRNN_CUDA=OFF
  case $platform in
    linux-64) FASTRNN_CUDA=ON build_for_linux x86_64 ;;
    linux-aarch64) build_for_linux aarch64 ;;
    osx-arm64) compile ".cpython-${abi#cp}-darwin.so" "$python/include/python$version" ;;
    win-64)
      compile ".$abi-$tag.pyd" "$python/include" \
        -Ccmake.define.Python_LIBRARY="$python/libs/python${abi#cp}.lib"
      ;;
  esac
  twine check --strict "$wheel"
}

python -m build --sdist --no-isolation --outdir "$dist" "$checkout"
twine check --strict "$dist/$release.tar.gz"
for_each_wheel build_wheel
