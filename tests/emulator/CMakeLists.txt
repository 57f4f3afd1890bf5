# The CUDA back end, built by the host compiler. The module lands in this folder and is never
# installed.
include_directories(BEFORE .)
add_compile_options(-fno-strict-aliasing)

if(FASTRNN_SANITIZE)
  # AddressSanitizer knows nothing of fibers' stacks.
  add_compile_options(--param=asan-stack=0 -Og)
  # Filling locals with a pattern, GCC 12 zeroes half of a pointer in some kernels' arguments.
  add_compile_options(-ftrivial-auto-var-init=uninitialized)
  set(checks "")
  set(destination ${CMAKE_CURRENT_BINARY_DIR})
else()
  # memory.cpp receives the sanitizers' calls; their libraries are not linked.
  set(checks -O1 -fsanitize=thread,alignment --param=tsan-instrument-func-entry-exit=0)
  set(destination ${CMAKE_CURRENT_SOURCE_DIR})
endif()
set_source_files_properties(${FASTRNN_KERNELS} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${checks}")
set_source_files_properties(${FASTRNN_CUDA_MODULE} PROPERTIES COMPILE_OPTIONS -O0)

# The emulator's own files come first, so that they get unchecked copies of inline functions.
pybind11_add_module(emulator NO_EXTRAS
  cublas.cpp fiber.cpp grid.cpp memory.cpp primitives.cpp runtime.cpp
  ${FASTRNN_CUDA_HOST} ${FASTRNN_CUDA_MODULE} ${FASTRNN_KERNELS})
target_link_libraries(emulator PRIVATE fastrnn_common)
set_target_properties(emulator PROPERTIES
  OUTPUT_NAME _cuda
  LIBRARY_OUTPUT_DIRECTORY ${destination})
