# Builds the programs against an installed Shapefuse, such as a wheel's: see docs/bundles.md.

cmake_minimum_required(VERSION 3.18)
project(shapefuse_bundle_examples LANGUAGES C)

if(NOT TARGET shapefuse::shapefuse_rt)
  find_package(shapefuse 0.1 REQUIRED)
endif()

foreach(name embed decode)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE shapefuse::shapefuse_rt)
endforeach()
