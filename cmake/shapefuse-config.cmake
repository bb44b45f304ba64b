# Defines shapefuse::shapefuse, the shared library, shapefuse::shapefuse_static, and
# shapefuse::shapefuse_rt, which only runs bundles.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/shapefuse-targets.cmake)
