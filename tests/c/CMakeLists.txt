# Each test_*.c is a program, run from the repository's root. All may use the files in support/.

add_library(test_base INTERFACE)
target_include_directories(test_base INTERFACE
  . $<TARGET_PROPERTY:shapefuse_objects,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(test_base INTERFACE SF_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(test_base INTERFACE shapefuse_static)

file(GLOB support CONFIGURE_DEPENDS support/*.c)
if(support)
  add_library(test_support STATIC ${support})
  target_link_libraries(test_support PUBLIC test_base)
endif()

add_custom_target(c_tests)
file(GLOB programs CONFIGURE_DEPENDS test_*.c)
foreach(program IN LISTS programs)
  get_filename_component(name ${program} NAME_WE)
  add_executable(${name} ${program})
  target_link_libraries(${name} PRIVATE $<TARGET_NAME_IF_EXISTS:test_support> test_base)
  add_dependencies(c_tests ${name})
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77
                       ENVIRONMENT SHAPEFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache)
endforeach()

add_executable(run_bundle bundle/run_bundle.c)
target_link_libraries(run_bundle PRIVATE shapefuse_rt m)
add_dependencies(test_bundle run_bundle)
target_compile_definitions(test_bundle PRIVATE RUN_BUNDLE="$<TARGET_FILE:run_bundle>")
