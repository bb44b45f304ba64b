/* file.h: whole files. A function that fails leaves the cause in errno. */
#ifndef SF_FILE_H
#define SF_FILE_H

#include "base/heap.h"

/* Bytes on the heap, freed with free(). */
typedef struct {
  char *data;
  size_t size;
} sf_blob;

bool sf_read_file(int file, sf_blob *out_blob);
bool sf_write_file(int file, const void *data, size_t bytes);

/* Makes a folder and its missing parents, for this user alone. */
bool sf_make_folders(const char *path);

/* Calls `visit` with the name of each entry of an open folder. */
void sf_list_folder(int folder, void (*visit)(void *context, int folder, const char *name),
                    void *context);

#endif
