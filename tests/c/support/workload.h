/* workload.h: one program of several kernels, with a call that checks its own results. */
#ifndef SF_TEST_WORKLOAD_H
#define SF_TEST_WORKLOAD_H

#include "support/programs.h"

extern const char workload_body[];

sf_status compile_workload(sf_program **out_program, sf_error *err);
/* With no program, it is parsed and interpreted. Wrong results go to check.h. */
sf_status run_workload(sf_program *program, int rows, int width, sf_error *err);

#endif
