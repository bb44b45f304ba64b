# Builds the examples against an installed Shapefuse:
#   cmake -S examples/c -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples
# Each runs on the CPU, or with the argument `cuda` on a GPU.

cmake_minimum_required(VERSION 3.18)
project(shapefuse_examples LANGUAGES C)

if(NOT TARGET shapefuse::shapefuse)
  find_package(shapefuse 0.1 REQUIRED)
endif()

enable_testing()
file(GLOB examples CONFIGURE_DEPENDS *.c)
foreach(source IN LISTS examples)
  get_filename_component(name ${source} NAME_WE)
  add_executable(example_${name} ${source})
  target_link_libraries(example_${name} PRIVATE shapefuse::shapefuse m)
  add_test(NAME example_${name} COMMAND example_${name})
  set_tests_properties(example_${name} PROPERTIES
                       ENVIRONMENT SHAPEFUSE_CACHE_DIR=${CMAKE_BINARY_DIR}/kernel-cache)
endforeach()
