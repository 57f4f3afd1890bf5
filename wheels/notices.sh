#!/usr/bin/env bash
# notices.sh PLATFORM FOLDER
# Copies the licences of what that platform's modules hold, from the tools' own packages.
# GCC's libraries, and the few objects of glibc, have exceptions under which they need none.
source "$(dirname "$0")/common.sh"
site=$(python -c "import sysconfig; print(sysconfig.get_path('purelib'))")
zig=$site/ziglang

# Some licences stand only in the comments at the top of a header.
top_comments() { sed '/^#/Q' "$1"; }

mkdir -p "$2"
cd "$2"
cp "$site"/pybind11-*.dist-info/licenses/LICENSE pybind11.txt

if [ "$1" = linux-64 ]; then
  cp "$site"/nvidia_cuda_runtime-*.dist-info/licenses/License.txt cuda.txt
  top_comments "$site"/nvidia/cu*/include/cccl/cub/device/device_radix_sort.cuh >cub.txt
  # CUB includes these two, whose licence NVIDIA's packages only name: Apache 2.0, as for LLVM.
  cp "$zig/lib/libcxx/LICENSE.TXT" thrust-and-libcudacxx.txt
fi

if [[ $1 != linux-* ]]; then
  cp "$zig/LICENSE" zig.txt
  cp "$zig/lib/libc/musl/COPYRIGHT" musl.txt  # Zig's mathematical functions derive from it
  for name in libcxx libcxxabi libunwind; do cp "$zig/lib/$name/LICENSE.TXT" $name.txt; done
fi

if [ "$1" = win-64 ]; then
  cp "$zig/lib/libc/mingw/COPYING" mingw-w64.txt
  top_comments "$zig/lib/libc/mingw/gdtoa/gdtoa.h" >gdtoa.txt
fi
