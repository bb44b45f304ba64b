# The `shapefuse` command. It is linked statically, so that pip can put it on the PATH by itself.

file(GLOB reader_sources CONFIGURE_DEPENDS read/*.c)
add_library(cli_readers STATIC ${reader_sources})
target_include_directories(cli_readers PUBLIC .)
target_link_libraries(cli_readers PUBLIC shapefuse_static)

file(GLOB command_sources CONFIGURE_DEPENDS *.c)
add_executable(cli ${command_sources})
target_link_libraries(cli PRIVATE cli_readers)
set_target_properties(cli PROPERTIES OUTPUT_NAME shapefuse
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(SKBUILD)
  install(TARGETS cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS cli)
endif()
