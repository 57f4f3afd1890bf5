# Zig's Clang, which carries each system's headers, and links its own C++ library in.
set(CMAKE_CXX_COMPILER python-zig c++ -target ${zig_target})
set(CMAKE_MODULE_LINKER_FLAGS_INIT -s)
set(CMAKE_AR llvm-ar)
set(CMAKE_NM llvm-nm)
set(CMAKE_RANLIB llvm-ranlib)
set(CMAKE_STRIP "" CACHE FILEPATH "")
