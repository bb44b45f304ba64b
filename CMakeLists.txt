cmake_minimum_required(VERSION 3.18)
project(shapefuse VERSION 0.1.0 LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
add_library(shapefuse_static STATIC ${sources})
target_include_directories(shapefuse_static PUBLIC include src)
