cmake_minimum_required(VERSION 3.24)
project(fastrnn LANGUAGES CXX)

option(FASTRNN_WERROR "Treat compiler warnings as errors" OFF)
option(FASTRNN_BASELINE_ONLY "Build no kernels beyond the baseline instruction set" OFF)

# MSVC has no vector extensions, and GCC for Windows cannot align AVX's vectors on the stack.
if(WIN32 AND NOT (MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL Clang))
  message(FATAL_ERROR "On Windows, install a wheel of fastrnn, or build it with MinGW's Clang")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FASTRNN_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
include_directories(csrc)
include(cmake/sanitize.cmake)

find_package(Threads REQUIRED)
if(NOT CMAKE_CROSSCOMPILING)
  set(interpreter Interpreter)
endif()
find_package(Python REQUIRED COMPONENTS ${interpreter} Development.Module)
find_package(pybind11 CONFIG REQUIRED)
# Modules share pybind11's state, unless this differs. With a wheel's own C++ library, ours would
# misread the exceptions of others, such as PyTorch's.
target_compile_definitions(pybind11::module INTERFACE PYBIND11_COMPILER_TYPE="_fastrnn")

set(system $<IF:$<PLATFORM_ID:Windows>,windows,posix>)

# What needs neither Python nor a back end.
add_library(fastrnn_common STATIC
  csrc/api/call.cpp
  csrc/api/layer.cpp
  csrc/api/listing.cpp
  csrc/api/loss.cpp
  csrc/core/builder.cpp
  csrc/core/options.cpp
  csrc/core/program.cpp
  csrc/platform/features.cpp
  csrc/platform/${system}/pages.cpp
  csrc/platform/${system}/process.cpp)
target_link_libraries(fastrnn_common PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
if(WIN32)
  target_sources(fastrnn_common PRIVATE csrc/platform/windows/heap.cpp)
  target_compile_options(fastrnn_common PUBLIC -fsized-deallocation)  # off by default for MinGW
endif()

add_library(fastrnn_cpu STATIC
  csrc/cpu/loss/loss.cpp
  csrc/cpu/rnn/driver.cpp
  csrc/cpu/rnn/schedule.cpp
  csrc/cpu/rnn/summands.cpp
  csrc/cpu/rnn/timeline.cpp
  csrc/cpu/runtime/isa.cpp
  csrc/cpu/runtime/memory.cpp
  csrc/cpu/runtime/plan.cpp
  csrc/cpu/runtime/team.cpp
  csrc/cpu/runtime/workers.cpp
  csrc/cpu/train/train.cpp)
target_link_libraries(fastrnn_cpu PUBLIC fastrnn_common)

# One object for each instruction set. The remaining arguments are its compiler flags.
function(add_kernels isa source)
  add_library(kernels_${isa} OBJECT csrc/cpu/${source}.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE FASTRNN_TABLE=kTable_${isa})
  target_compile_options(kernels_${isa} PRIVATE
    ${FASTRNN_KERNEL_LEVEL} -ffp-contract=fast -fno-math-errno ${ARGN})
  target_sources(fastrnn_cpu PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
  # The linker keeps one copy of each weak function, whichever instruction set it was compiled for.
  # Only ELF marks those W, so no function may be external but the two that are meant to be.
  if(FASTRNN_WERROR AND CMAKE_NM)
    add_custom_command(TARGET fastrnn_cpu POST_BUILD VERBATIM COMMAND
      sh -c "! \"$0\" -C \"$1\" | grep ' [TW] ' | grep -v '_bf16('"
      ${CMAKE_NM} $<TARGET_OBJECTS:kernels_${isa}>)
  endif()
endfunction()

add_kernels(baseline simd/table)
if(FASTRNN_BASELINE_ONLY)
  message(STATUS "fastrnn: the other instruction sets are left out")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx512 -mavx512f -mavx512dq -mavx512vl -mfma)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC would park spare pointers in vector registers, and fetch them through the busiest ports.
    list(APPEND avx512 -mtune-ctrl=^inter_unit_moves_to_vec,^inter_unit_moves_from_vec)
  endif()
  add_kernels(avx2 simd/table -mavx2 -mfma -mf16c)
  add_kernels(avx512 simd/table ${avx512})
  add_kernels(bf16 gemm/bf16_kernel ${avx512} -mavx512bw -mavx512bf16)
  add_kernels(avx2_integers gemm/integer_table -DFASTRNN_EXACT=kTable_avx2 -mavx2 -mfma)
  add_kernels(avx_vnni gemm/integer_table -DFASTRNN_EXACT=kTable_avx2 -mavx2 -mfma -mavxvnni)
  add_kernels(avx512_vnni gemm/integer_table -DFASTRNN_EXACT=kTable_avx512 ${avx512} -mavx512vnni)
  target_compile_definitions(fastrnn_cpu PRIVATE FASTRNN_X86_TABLES)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # Apple's baseline has it already.
  add_kernels(dotprod gemm/integer_table $<$<NOT:$<PLATFORM_ID:Darwin>>:-march=armv8.2-a+dotprod>)
  target_compile_definitions(fastrnn_cpu PRIVATE FASTRNN_ARM_TABLES)
endif()

# NO_EXTRAS: link-time optimisation must not move code between instruction sets.
pybind11_add_module(_cpu NO_EXTRAS
  csrc/bindings/cpu_module.cpp
  csrc/bindings/xla.cpp
  csrc/bindings/xla_passes.cpp)
target_link_libraries(_cpu PRIVATE fastrnn_cpu)
install(TARGETS _cpu DESTINATION fastrnn)

include(cmake/cuda.cmake)
