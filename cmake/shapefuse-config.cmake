# Defines shapefuse::shapefuse, the shared library, and shapefuse::shapefuse_static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/shapefuse-targets.cmake)
