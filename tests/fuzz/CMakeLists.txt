# Each fuzz_*.c is a libFuzzer target, with its seeds in corpus/. They need clang and
# -DSF_SANITIZE=fuzzer-no-link,address,undefined.

file(GLOB targets CONFIGURE_DEPENDS fuzz_*.c)
foreach(source IN LISTS targets)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_base)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
endforeach()
