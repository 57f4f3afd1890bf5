# The target fastrnn._cuda. FASTRNN_GPUS lists the local GPUs, if it is built for those.
if("$ENV{CUDACXX}" STREQUAL "")
  file(GLOB from_pip ${Python_SITELIB}/nvidia/cu[0-9]*/bin)
  find_program(CMAKE_CUDA_COMPILER nvcc
    PATHS $ENV{CUDA_HOME}/bin $ENV{CUDA_PATH}/bin /usr/local/cuda/bin ${from_pip})
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "There is no nvcc: put it on the PATH, or name it in CUDACXX")
  endif()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  set(choose_architectures ON)
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1)  # the first with kernel arguments of 32 KB
  message(FATAL_ERROR
    "fastrnn needs nvcc 12.1 or later, but ${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}")
endif()

if(choose_architectures)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known)
  set(architectures 75-real 80-real 90)
  if(known MATCHES "compute_120\n")
    list(APPEND architectures 120-real)
  endif()
  if(FASTRNN_GPUS)
    set(architectures "")
    # For a GPU that is newer than nvcc, the driver compiles an older one's PTX.
    foreach(gpu IN LISTS FASTRNN_GPUS)
      if(known MATCHES "compute_${gpu}\n")
        list(APPEND architectures ${gpu})
      elseif(gpu GREATER 90)
        list(APPEND architectures 90-virtual)
      else()
        list(APPEND architectures 80-virtual)
      endif()
    endforeach()
    list(REMOVE_DUPLICATES architectures)
  endif()
  # In the cache, where CMake has just put nvcc's default, so that configuring again keeps them.
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "" FORCE)
endif()

# CMake learnt this flag in 3.25.2, and Debian 12 has 3.25.1.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

# Apart from the module, so that a build for another Python compiles no kernel again.
add_library(fastrnn_cuda OBJECT
  ${FASTRNN_KERNELS} ${FASTRNN_CUDA_HOST} csrc/cuda/runtime/runtime.cu)
set_target_properties(fastrnn_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
target_compile_options(fastrnn_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda>)
# With FASTRNN_WERROR, a persistent kernel whose weights leave its registers fails the build.
set_source_files_properties(
  csrc/cuda/rnn/persistent_forward.cu csrc/cuda/rnn/persistent_backward.cu
  PROPERTIES COMPILE_OPTIONS "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage")

pybind11_add_module(_cuda NO_EXTRAS ${FASTRNN_CUDA_MODULE})
target_link_libraries(_cuda PRIVATE fastrnn_cuda fastrnn_common)
# The runtime is linked in and kept private, so that importing needs no driver and no toolkit.
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _cuda DESTINATION fastrnn)
