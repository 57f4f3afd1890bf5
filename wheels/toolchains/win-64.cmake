set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(zig_target x86_64-windows-gnu)
include(${CMAKE_CURRENT_LIST_DIR}/zig.cmake)
# Clang would give each operand of a stage a pointer of its own, and spill them: up to a tenth of a
# narrow layer's time.
set(CMAKE_CXX_FLAGS "-fomit-frame-pointer -fno-unroll-loops -mllvm -disable-lsr")
