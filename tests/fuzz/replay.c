/* Stands in for libFuzzer: gives each file on the command line to the target once. */
#include "base/file.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int main(int count, char **paths) {
  if (count < 2) return fputs("there is no seed to replay\n", stderr), 1;
  for (int i = 1; i < count; i++) {
    sf_blob seed;
    int file = open(paths[i], O_RDONLY);
    if (file < 0 || !sf_read_file(file, &seed)) return perror(paths[i]), 1;
    LLVMFuzzerTestOneInput((const uint8_t *)seed.data, seed.size);
    free(seed.data);
    close(file);
  }
  return 0;
}
