#!/usr/bin/env bash
# Installs each wheel in dist/ into a Python for its platform, and tests it there. Any arguments go
# to pytest, in place of the usual files. docs/wheels.md says what it needs.
source "$(dirname "$0")/common.sh"
arguments=("$@")
export FASTRNN_NO_EMULATOR=1

# What needs only NumPy. Under QEMU, a test can neither start Python nor trust the process's limits.
emulated=(kernels/test_{accuracy,int8,layers,losses,narrow,options}.py runtime/test_threads.py)
native=("${emulated[@]}" api/test_{calls,errors,main}.py kernels/test_{extremes,padding,tf32}.py
  runtime/test_{plans,lifetime,limits,process}.py)

# install SITE PACKAGE...
install() {
  pip install --target "$1" --upgrade --no-compile --no-warn-conflicts --only-binary :all: \
    --python-version "$version" \
    --platform "$tag" --platform "${tag/_2_28/2014}" "$wheel" pytest hypothesis "${@:2}"
}

# check FILE..., with the Python that the array `run` starts
check() {
  [ ${#arguments[@]} = 0 ] || set -- "${arguments[@]}"
  cd "$checkout/tests"
  "${run[@]}" -m fastrnn
  "${run[@]}" -m pytest -q -p no:cacheprovider -k "not torch" "$@"
}

test_linux-64() {
  install "$python/lib/python$version/site-packages"
  fetch_gcc
  # On the oldest C library that the tag promises.
  local glibc=$gcc/x86_64-conda-linux-gnu/sysroot/lib64
  "$glibc/ld-linux-x86-64.so.2" --library-path "$glibc:$gcc/lib" "$python/bin/python" -m fastrnn
  run=("$python/bin/python")
  check "${native[@]}" gpu/test_cuda_setup.py::test_a_cuda_build_without_its_driver_runs_on_the_cpu
}

# On QEMU 7.2's default model, NumPy's own matrix products are wrong.
test_linux-aarch64() {
  install "$python/lib/python$version/site-packages"
  fetch_gcc
  run=(qemu-aarch64 -cpu cortex-a76 -L "$gcc/aarch64-conda-linux-gnu/sysroot" "$python/bin/python")
  # QEMU 7.2 itself aborts when a forked child starts a thread.
  PYTEST_ADDOPTS="--deselect tests/runtime/test_threads.py::test_a_forked_child" \
    check "${emulated[@]}"
}

# Wine 8's own C library lacks functions that NumPy calls, and conda's Python brings Microsoft's.
# Without wbemprox, Python's `platform` does not ask for what Wine lacks.
test_win-64() {
  install "$python/Lib/site-packages" colorama "hypothesis<6.156"  # later ones need a newer Wine
  export WINEPREFIX=$work/$platform/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;wbemprox="
  exec </dev/null > >(cat) 2>&1  # its Python does not start if the output is a file
  wine winecfg -v win10
  run=(wine "$python/python.exe")
  check "${native[@]}"
}

# For a wheel that cannot run here. pip checks its tags, and that NumPy has one to match.
unpack() {
  install "$work/$platform/unpacked$version" >&2
  ls "$work/$platform/unpacked$version/fastrnn/$1"
}

# Reads the symbols that a module expects of Python.
check_symbols() {
  local unresolved
  unresolved=$(comm -23 <(sort) <(python_symbols | sort))
  echo "unresolved: ${unresolved:-none}"
  [ -z "$unresolved" ]
  echo "$abi-$tag: inspected, NOT RUN"
}

inspect_win-64() {
  local module headers
  module=$(unpack "_cpu.$abi-$tag.pyd")
  headers=$(llvm-objdump --private-headers "$module")
  for wanted in coff-x86-64 "DLL Name: python${abi#cp}.dll" " PyInit__cpu$"; do
    grep "$wanted" <<<"$headers"
  done
  llvm-readobj --coff-imports "$module" | grep -oP 'Symbol: \K_?Py\w+' | check_symbols
}

# Nothing here can run it, so this checks what macOS's loader would.
inspect_osx-arm64() {
  local module headers
  module=$(unpack "_cpu.cpython-${abi#cp}-darwin.so")
  headers=$(llvm-objdump --macho --private-headers --dylibs-used --exports-trie "$module")
  for wanted in "ARM64 .* DYLIB" "minos 14.0" LC_CODE_SIGNATURE " _PyInit__cpu$"; do
    grep "$wanted" <<<"$headers"
  done
  [ "$(grep -c LC_LOAD_DYLIB <<<"$headers")" = 1 ]
  grep -m1 /usr/lib/libSystem <<<"$headers"
  # What libSystem does not supply, Python must.
  llvm-nm -mu "$module" | awk '!/libSystem/ { print substr($3, 2) }' | check_symbols
}

test_wheel() {
  ls "$wheel"
  python -m zipfile -l "$wheel" | grep -o "licenses/third-party/\S*"
  if [ "$platform" = osx-arm64 ] || lacks_python; then
    "inspect_$platform"
  else
    fetch_python "$platform" "$version"
    "test_$platform"
  fi
}

for_each_wheel test_wheel
