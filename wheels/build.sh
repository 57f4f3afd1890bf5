#!/usr/bin/env bash
# Writes the sdist and the wheels into dist/. docs/wheels.md says what it needs.
source "$(dirname "$0")/common.sh"

# headers_of PLATFORM VERSION
headers_of() {
  fetch_python "$1" "$2" >&2 && dirname "$(find "$work/$1/python$2/include" -name Python.h)"
}

# Python's headers are the same on every system but for pyconfig.h, and those of 3.15 test nothing
# there that 3.14's lacks. An import library holds only names.
stand_in_for_python() {
  echo "conda-forge gave no Python $version for $platform: using the headers of Linux's"
  python=$work/$platform/stand-in$version headers=$python/include
  mkdir -p "$python/libs"
  cp -aT "$(headers_of linux-64 "$version")" "$headers"
  cp -a "$(headers_of "$platform" 3.14)/pyconfig.h" "$headers"
  [ "$platform" = win-64 ] || return 0
  { echo EXPORTS; python_symbols; } >"$python/exports.def"
  llvm-dlltool -m i386:x86-64 -d "$python/exports.def" -D "python${abi#cp}.dll" \
    -l "$python/libs/python${abi#cp}.lib"
}

# compile SUFFIX SETTING...
# All Pythons share a folder, so that only the bindings are compiled again.
compile() {
  local notices=$work/$platform/notices
  "$checkout/wheels/notices.sh" "$platform" "$notices"
  python -m build --wheel --no-isolation --outdir "$dist" "$checkout" \
    -Cbuild-dir="$work/$platform/objects" -Cwheel.tags="$abi-$abi-$tag" \
    -Cwheel.force-include."$notices"='${SKBUILD_METADATA_DIR}/licenses/third-party' \
    -Ccmake.toolchain-file="$checkout/wheels/toolchains/$platform.cmake" \
    -Ccmake.python-hints=false -Ccmake.define.{FASTRNN_WERROR=ON,PYTHON_IS_DEBUG=OFF} \
    -Ccmake.define.{PYTHON_MODULE_EXTENSION="$1",Python_INCLUDE_DIR="$headers"} "${@:2}"
}

build_for_linux() {
  fetch_gcc
  PATH=$gcc/bin:$PATH compile ".cpython-${abi#cp}-$1-linux-gnu.so"
  # The oldest tag that would be true. `repair` cannot be given a tag of another processor.
  auditwheel show --json "$wheel" | grep -E '"overall_tag": "manylinux_2_(1[0-9]|2[0-8])_'
}

build_wheel() {
  if lacks_python; then stand_in_for_python; else headers=$(headers_of "$platform" "$version"); fi
  export FASTRNN_CUDA=OFF
  case $platform in
    linux-64) FASTRNN_CUDA=ON build_for_linux x86_64 ;;
    linux-aarch64) build_for_linux aarch64 ;;
    osx-arm64) compile ".cpython-${abi#cp}-darwin.so" ;;
    win-64)
      compile ".$abi-$tag.pyd" -Ccmake.define.Python_LIBRARY="$python/libs/python${abi#cp}.lib"
      ;;
  esac
  twine check --strict "$wheel"
}

python -m build --sdist --no-isolation --outdir "$dist" "$checkout"
twine check --strict "$dist/$release.tar.gz"
for_each_wheel build_wheel
