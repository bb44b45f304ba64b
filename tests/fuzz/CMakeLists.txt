# Each fuzz_NAME.c is a libFuzzer target, with its seeds in corpus/NAME. `make fuzz` builds them with
# clang and runs them. Any other build makes each a test that replays its seeds.

set(SF_FUZZ_SECONDS 300 CACHE STRING "How long the target `fuzz` runs each parser")
add_custom_target(fuzz)

file(GLOB targets CONFIGURE_DEPENDS fuzz_*.c)
foreach(source IN LISTS targets)
  get_filename_component(name ${source} NAME_WE)
  string(REPLACE fuzz_ ${CMAKE_CURRENT_SOURCE_DIR}/corpus/ seeds ${name})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_base cli_readers)
  if(SF_SANITIZE MATCHES fuzzer)
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
    file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/found/${name})
    add_custom_target(run_${name} USES_TERMINAL
      COMMAND ${name} -max_total_time=${SF_FUZZ_SECONDS} -timeout=20 -verbosity=0
              -print_final_stats=1 found/${name} ${seeds})
    add_dependencies(fuzz run_${name})
  else()
    target_sources(${name} PRIVATE replay.c)
    file(GLOB files CONFIGURE_DEPENDS ${seeds}/*)
    add_test(NAME ${name} COMMAND ${name} ${files})
  endif()
endforeach()
