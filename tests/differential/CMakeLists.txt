# The differential fuzzer. docs/testing.md describes it.

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(differential ${sources})
target_link_libraries(differential PRIVATE test_base)
target_link_options(differential PRIVATE LINKER:--wrap=sf_run_kernels,--wrap=sf_classify
                    LINKER:--wrap=sf_build_drafts,--wrap=sf_cache_modules
                    LINKER:--wrap=sf_choose_matmul,--wrap=sf_run_generated)

function(add_differential_test name)
  add_test(NAME differential_${name} COMMAND differential --jobs=1 --shrink=10 ${ARGN})
  set_tests_properties(differential_${name} PROPERTIES TIMEOUT 900 COST 100
                       ENVIRONMENT SHAPEFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache)
endfunction()

file(GLOB cases CONFIGURE_DEPENDS cases/*.sf)
add_differential_test(cases ${cases})
add_differential_test(plans --count=2000 --elements=5000 --targets=interpreter,terms)
add_differential_test(product_plans --products --count=200 --elements=10000
                      --targets=interpreter,terms)
add_differential_test(products --products --count=12 --trials=1 --elements=100000)
# In halves, which run side by side.
add_differential_test(programs_1 --seed=0 --count=150 --trials=2 --elements=500000)
add_differential_test(programs_2 --seed=150 --count=150 --trials=2 --elements=500000)

add_test(NAME differential_planted_edits COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/plant_bugs.sh --dry-run)

# Skipped where there is no NVRTC.
add_differential_test(gpu_builds --seed=300 --count=8 --trials=2 --elements=500000
                      --targets=cuda-emulated)
set_property(TEST differential_gpu_builds APPEND PROPERTY ENVIRONMENT SHAPEFUSE_CHECK_ARCHS=75,80,90)
set_tests_properties(differential_gpu_builds PROPERTIES
                     SKIP_REGULAR_EXPRESSION "NVRTC, which builds GPU kernels, was not found")
