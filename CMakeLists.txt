cmake_minimum_required(VERSION 3.18)
project(shapefuse VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "A fusion compiler for tensor programs with run-time sizes")

option(SF_PYTHON "Build the extension module shapefuse._C" OFF)
option(SF_TESTS "Build the C tests" OFF)
option(SF_WERROR "Treat warnings as errors" OFF)
set(SF_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE= SF_VERSION_TEXT="${PROJECT_VERSION}")
# Folded constants and the interpreter must round as the kernels do.
add_compile_options(-Wall -Wextra -ffp-contract=off $<$<BOOL:${SF_WERROR}>:-Werror>)
if(SF_SANITIZE)
  add_compile_options(-fsanitize=${SF_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${SF_SANITIZE})
endif()

find_package(Threads REQUIRED)
set(system_libraries Threads::Threads ${CMAKE_DL_LIBS} m)

include(cmake/embed.cmake)
file(GLOB_RECURSE embedded CONFIGURE_DEPENDS src/*.h src/*.cuh src/*.css)
list(FILTER embedded INCLUDE REGEX "/prelude/[^/]*$|\\.(cuh|css)$")
sf_embed(embedded_sources ${embedded})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS src/*.h src/*.cuh include/*.h)
set(build_id ${PROJECT_BINARY_DIR}/embedded/build_id.c)
add_custom_command(
  OUTPUT ${build_id}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${build_id}
          -P ${PROJECT_SOURCE_DIR}/cmake/build_id.cmake
  DEPENDS ${sources} ${headers}
  VERBATIM)

# What a call needs, which links without the compiler.
set(for_calls "/src/(base|device|runtime|kernel/classes)/|/src/(sym/flat|kernel/(coordinates|geometry|kernel|patterns))\\.c$")
set(runtime_only ${PROJECT_SOURCE_DIR}/src/runtime/alone.c)
list(REMOVE_ITEM sources ${runtime_only})
set(runtime_sources ${sources})
list(FILTER runtime_sources INCLUDE REGEX ${for_calls})
list(FILTER sources EXCLUDE REGEX ${for_calls})
add_library(shapefuse_runtime_objects OBJECT ${runtime_sources} ${build_id})
target_include_directories(shapefuse_runtime_objects PUBLIC include src)
add_library(shapefuse_objects OBJECT ${sources} ${embedded_sources})
target_include_directories(shapefuse_objects PUBLIC include src ${PROJECT_BINARY_DIR}/embedded)
set(runtime_objects $<TARGET_OBJECTS:shapefuse_runtime_objects>)

add_library(shapefuse_static STATIC $<TARGET_OBJECTS:shapefuse_objects> ${runtime_objects})
set_target_properties(shapefuse_static PROPERTIES OUTPUT_NAME shapefuse)
target_include_directories(shapefuse_static PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(shapefuse_static PUBLIC ${system_libraries})

function(add_shared_library name)
  add_library(${name} SHARED ${ARGN})
  # Before 1.0, a new minor version may change the binary interface.
  if(NOT SKBUILD) # a wheel cannot hold links
    set_target_properties(${name} PROPERTIES VERSION ${PROJECT_VERSION}
                          SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  endif()
  target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${name} PRIVATE ${system_libraries})
  # It stays loaded, since threads hold destructors that point into it.
  target_link_options(${name} PRIVATE LINKER:-Bsymbolic-functions,-z,nodelete)
  if(NOT SF_SANITIZE)
    target_link_options(${name} PRIVATE LINKER:--no-undefined)
  endif()
  add_library(shapefuse::${name} ALIAS ${name})
endfunction()

add_shared_library(shapefuse $<TARGET_OBJECTS:shapefuse_objects> ${runtime_objects})
add_shared_library(shapefuse_rt ${runtime_only} ${runtime_objects})
target_include_directories(shapefuse_rt PRIVATE src)
include(cmake/install.cmake)

add_subdirectory(cli)

if(SF_PYTHON)
  file(GLOB extension_sources CONFIGURE_DEPENDS python/ext/*.c)
  if(extension_sources)
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
    Python_add_library(_C MODULE WITH_SOABI ${extension_sources})
    target_link_libraries(_C PRIVATE shapefuse_static)
    target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
    if(SKBUILD)
      install(TARGETS _C DESTINATION shapefuse)
    else()
      set_target_properties(_C PROPERTIES
                            LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/shapefuse)
      # With python/ on the path, torch.compile then finds the back end by name, as if installed.
      set(metadata ${PROJECT_SOURCE_DIR}/python/shapefuse.egg-info)
      file(WRITE ${metadata}/PKG-INFO "Name: shapefuse\nVersion: ${PROJECT_VERSION}\n")
      file(WRITE ${metadata}/entry_points.txt
           "[torch_dynamo_backends]\nshapefuse = shapefuse._torch.backend:backend\n")
    endif()
  endif()
endif()

if(SF_TESTS)
  enable_testing()
  add_subdirectory(examples/bundles)
  add_subdirectory(examples/c)
  add_subdirectory(tests/c)
  add_subdirectory(tests/fuzz)
  add_subdirectory(tests/differential)
endif()
