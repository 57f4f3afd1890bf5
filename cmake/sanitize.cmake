# Instrumented builds for tests/programs/sanitize.py. They need GCC.
set(FASTRNN_SANITIZE "" CACHE STRING "What to pass to -fsanitize=")
option(FASTRNN_SANITIZE_QUICKLY "Leave out of the kernels the checks that are slow to compile" OFF)

set(FASTRNN_KERNEL_LEVEL -O2)
if(NOT FASTRNN_SANITIZE)
  return()
endif()

# Unrolled and instrumented, the kernels would take far longer to build than to test.
set(FASTRNN_KERNEL_LEVEL -Og)
if(FASTRNN_SANITIZE_QUICKLY)
  # These take three quarters of the time. AddressSanitizer still checks the bounds of each access.
  list(APPEND FASTRNN_KERNEL_LEVEL -fno-sanitize-address-use-after-scope
    -fno-sanitize=null,pointer-overflow,object-size,alignment)
endif()
add_compile_definitions(FASTRNN_SANITIZED)
add_compile_options(-g1 -fsanitize=${FASTRNN_SANITIZE} -fno-sanitize-recover=all
  --param=asan-instrumentation-with-call-threshold=0
  -ftrivial-auto-var-init=pattern)  # buffers on the stack start as -1.7e38 or less
add_link_options(-fsanitize=${FASTRNN_SANITIZE})
