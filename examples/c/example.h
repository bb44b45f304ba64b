/* example.h: what the examples share. */
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <shapefuse/shapefuse.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const sf_device cpu = {SF_DEVICE_CPU, 0};
static sf_error err;

static inline void must(sf_status status) {
  if (status == SF_OK) return;
  fprintf(stderr, "%s\n", err.message);
  exit(1);
}

static inline sf_device chosen_device(int argc, char **argv) {
  return argc > 1 && !strcmp(argv[1], "cuda") ? (sf_device){SF_DEVICE_CUDA, 0} : cpu;
}

/* Free these with sf_release. */
static inline sf_tensor allocated(sf_tensor description) {
  must(sf_allocate(&description, NULL, &err));
  return description;
}

static inline sf_tensor copied_to(sf_device device, sf_tensor from) {
  sf_tensor to = from;
  to.device = device;
  to = allocated(to);
  must(sf_copy(&to, &from, NULL, &err));
  return to;
}

/* From -0.5 to 0.5, and the same in every run. */
static inline float noise(void) {
  static uint32_t state = 1;
  state = state * 1664525 + 1013904223;
  return (float)(state >> 8) / (1 << 24) - 0.5F;
}

#endif
