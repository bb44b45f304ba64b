# The differential fuzzer. docs/testing.md describes it.

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(differential EXCLUDE_FROM_ALL ${sources})
target_link_libraries(differential PRIVATE test_base)
