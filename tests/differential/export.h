/* export.h: cases for tests/python/test_generated_programs.py, which holds PyTorch to the oracle.
 */
#ifndef SF_DIFFERENTIAL_EXPORT_H
#define SF_DIFFERENTIAL_EXPORT_H

/* Prints a line of JSON for each small trial that has all of its indices in range. */
void export_case(const char *text);

#endif
