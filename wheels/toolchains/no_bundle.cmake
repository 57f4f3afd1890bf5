# Zig's linker makes no bundles, and Python loads a shared library just as well.
set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)
