# fastrnn._cuda. The environment variable FASTRNN_CUDA chooses:
#   unset  build it for the local GPUs if that works, and else leave it out
#   ON     build it for sm_75, sm_80, sm_90, sm_120 if nvcc knows it, and later GPUs, or fail
#   OFF    leave it out
# CUDAARCHS names other GPUs. A package without the module has a note that says why.
option(FASTRNN_EMULATOR "Build the tests' emulator of the CUDA back end" OFF)

set(FASTRNN_KERNELS
  rnn/persistent_forward.cu rnn/persistent_backward.cu rnn/stepwise.cu rnn/driver.cu
  rnn/persistent.cu rnn/simple_sweep.cu rnn/single_steps.cu
  loss/loss.cu runtime/call.cu runtime/probe.cu)
set(FASTRNN_CUDA_HOST runtime/blas.cpp runtime/plan.cpp)
list(TRANSFORM FASTRNN_KERNELS PREPEND ${PROJECT_SOURCE_DIR}/csrc/cuda/)
list(TRANSFORM FASTRNN_CUDA_HOST PREPEND ${PROJECT_SOURCE_DIR}/csrc/cuda/)
set(FASTRNN_CUDA_MODULE ${PROJECT_SOURCE_DIR}/csrc/bindings/cuda_module.cpp)

if(FASTRNN_EMULATOR)
  add_subdirectory(tests/emulator)
endif()

string(TOUPPER "$ENV{FASTRNN_CUDA}" wanted)
if(wanted MATCHES "^(ON|1)$")
  include(cmake/cuda_module.cmake)
  return()
elseif(NOT wanted MATCHES "^(OFF|0|)$")
  message(FATAL_ERROR "FASTRNN_CUDA must be ON, OFF or unset, got $ENV{FASTRNN_CUDA}")
endif()

# It receives the module or the note.
set(outcome ${PROJECT_BINARY_DIR}/cuda-outcome)
set(note ${outcome}/_no_cuda.txt)
file(REMOVE_RECURSE ${outcome})
install(DIRECTORY ${outcome}/ DESTINATION fastrnn)

if(NOT wanted STREQUAL "")
  file(WRITE ${note} "FASTRNN_CUDA was OFF.")
  if(CMAKE_CROSSCOMPILING)
    file(WRITE ${note} "fastrnn's CUDA is for Linux, and only the x86-64 wheel holds it.")
  endif()
  return()
endif()

execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader TIMEOUT 60
                RESULT_VARIABLE status OUTPUT_VARIABLE report ERROR_VARIABLE report)
string(REGEX MATCHALL "[^\n]+" gpus "${report}")
list(FILTER gpus INCLUDE REGEX "^(7\\.5|([89]|[1-9][0-9])\\.[0-9])$")
list(TRANSFORM gpus REPLACE "\\." "")
if(NOT gpus)
  file(WRITE ${note}
    "nvidia-smi showed no GPU of compute capability 7.5 or more (status: ${status}).\n${report}")
  return()
endif()

# CMake can recover from neither a bad compiler nor a failed target. So the module gets a build of
# its own, with this one's settings.
get_cmake_property(names CACHE_VARIABLES)
list(FILTER names INCLUDE REGEX
  "^(FASTRNN_|Python_|pybind11_DIR|CMAKE_(CUDA_|CXX_COMPILER|CXX_FLAGS|BUILD_TYPE|MAKE_PROGRAM))")
set(settings ${PROJECT_BINARY_DIR}/cuda-settings.cmake)
file(WRITE ${settings} "set(FASTRNN_GPUS [[${gpus}]] CACHE STRING \"\" FORCE)\n")
foreach(name IN LISTS names)
  file(APPEND ${settings} "set(${name} [==[${${name}}]==] CACHE STRING \"\" FORCE)\n")
endforeach()
add_custom_target(try_cuda ALL VERBATIM COMMAND ${CMAKE_COMMAND}
  -Dsource=${PROJECT_SOURCE_DIR} -Dbuild=${PROJECT_BINARY_DIR}/cuda -Dgenerator=${CMAKE_GENERATOR}
  -Dsettings=${settings} -Doutcome=${outcome} -Dnote=${note}
  -P ${PROJECT_SOURCE_DIR}/cmake/try_cuda.cmake)
