# conda-forge's GCC, on the C library of manylinux_2_28.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_CXX_COMPILER ${CMAKE_SYSTEM_PROCESSOR}-conda-linux-gnu-g++)
# That system's C++ library is too old, so each module has a private one. conda's own specs would
# have a module look for libraries in the compiler's folder.
set(CMAKE_MODULE_LINKER_FLAGS
  "-static-libstdc++ -Wl,--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map -specs=builtin.specs")
