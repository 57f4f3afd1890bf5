set(CMAKE_SYSTEM_PROCESSOR x86_64)
include(${CMAKE_CURRENT_LIST_DIR}/linux.cmake)
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
# GCC 12.4 warns falsely of `vector = {x}`.
set(CMAKE_CXX_FLAGS "-Wno-array-bounds -Wno-stringop-overread")
