# What build.sh and test.sh share. Their tools, and all that they keep, are in $work.
set -euo pipefail
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$checkout/build/wheels
dist=$checkout/dist
release=fastrnn-$(sed -n 's/^version = "\(.*\)"/\1/p' "$checkout/pyproject.toml")
PYTHONS=${PYTHONS:-3.14 3.15}
PLATFORMS=${PLATFORMS:-linux-64 linux-aarch64 win-64 osx-arm64}

# By conda's names for the platforms. NumPy's wheels need macOS 14 too.
declare -A tags=(
  [linux-64]=manylinux_2_28_x86_64
  [linux-aarch64]=manylinux_2_28_aarch64
  [win-64]=win_amd64
  [osx-arm64]=macosx_14_0_arm64
)

unset PYTHONPATH
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=$work/tools/bin:$PATH
if [ "$checkout/pyproject.toml" -nt "$work/tools/installed" ]; then
  "${PYTHON:-python3}" -m venv "$work/tools"
  pip install --group "$checkout/pyproject.toml:wheels"
  touch "$work/tools/installed"
fi

# fetch FOLDER ARGUMENT...
fetch() {
  [ -e "$1/installed" ] && return
  micromamba create -qy --no-pyc -p "$1" -c conda-forge "${@:2}" && touch "$1/installed"
}

# Calls a function for each wheel, with these variables set. One failure does not stop the others.
for_each_wheel() {
  local platform version abi tag wheel python gcc failed=()
  for platform in $PLATFORMS; do
    for version in $PYTHONS; do
      abi=cp${version/./} tag=${tags[$platform]}
      wheel=$dist/$release-$abi-$abi-$tag.whl
      python=$work/$platform/python$version gcc=$work/$platform/gcc
      echo "== $abi-$tag"
      # Within a condition, bash would ignore -e.
      set +e
      (set -e; "$1")
      [ $? = 0 ] || failed+=("$abi-$tag")
      set -e
    done
  done
  [ ${#failed[@]} = 0 ] || { echo "failed: ${failed[*]}" >&2; false; }
}

# fetch_python PLATFORM VERSION
fetch_python() {
  CONDA_OVERRIDE_OSX=14.0 CONDA_OVERRIDE_WIN=10 fetch "$work/$1/python$2" --platform "$1" "python=$2"
}

# conda-forge may have 3.15 only for Linux. Then build.sh makes do, and test.sh only inspects.
lacks_python() {
  [[ $version = 3.15 && $platform != linux-* ]] && ! fetch_python "$platform" "$version" &>/dev/null
}

# The names of this version's C API, as its Python for Linux exports them.
python_symbols() {
  fetch_python linux-64 "$version" >&2
  llvm-nm -Dj --defined-only "$work/linux-64/python$version/bin/python$version" | grep '^_\?Py'
}

# The kernels are tuned on GCC 12.
fetch_gcc() {
  local version=14
  [ "$platform" = linux-64 ] && version=12
  fetch "$gcc" "gxx_$platform=$version" "sysroot_$platform=2.28"
}
