/* tokens.h: what the two programs share. */
#ifndef TOKENS_H
#define TOKENS_H

#include <shapefuse/bundle.h>
#include <shapefuse/memory.h>

#include <stdio.h>
#include <stdlib.h>

enum { MOST_TOKENS = 512 };

static sf_error err;

static inline void require(sf_status status) {
  if (status == SF_OK) return;
  fprintf(stderr, "%s\n", err.message);
  exit(1);
}

/* Reads the words after the bundle's path, and returns their count. */
static inline int read_tokens(int count, char **words, int64_t ids[MOST_TOKENS]) {
  if (count < 3 || count - 2 > MOST_TOKENS) {
    fprintf(stderr, "usage: %s BUNDLE ID...  (at most %d ids)\n", words[0], MOST_TOKENS);
    exit(2);
  }
  for (int i = 2; i < count; i++) ids[i - 2] = strtoll(words[i], NULL, 10);
  return count - 2;
}

/* A batch of one, on the program's device. */
static inline sf_datum row_of(const sf_program *program, int64_t *values, int length) {
  sf_tensor here = {
      .data = values, .dtype = SF_INT64, .rank = 2, .sizes = {1, length}, .strides = {length, 1}};
  sf_datum there = {.tensor = here};
  there.tensor.device = sf_describe_bundle(program)->device;
  require(sf_allocate(&there.tensor, NULL, &err));
  require(sf_copy(&there.tensor, &here, NULL, &err));
  return there;
}

/* Replaces a result by a copy on the CPU. */
static inline void bring_back(sf_tensor *result) {
  sf_tensor here = *result;
  here.device = (sf_device){SF_DEVICE_CPU, 0};
  require(sf_allocate(&here, NULL, &err));
  require(sf_copy(&here, result, NULL, &err));
  sf_release(result);
  *result = here;
}

#endif
