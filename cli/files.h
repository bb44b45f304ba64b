/* files.h: output files that appear whole, or not at all.
 *
 * A staged file is written under a hidden name beside its own. Whatever is still staged is removed
 * when the process exits or a signal ends it. */
#ifndef CLI_FILES_H
#define CLI_FILES_H

#include "read/fail.h"

/* Makes it an error to stage this file, by any of its names. "-" is the standard input. */
sf_status protect_file(const char *path, sf_error *err);

/* `folder` may be NULL, and is made if it is missing. The path lives as long as the process. */
sf_status stage_file(const char *folder, const char *name, FILE **out_stream, const char **out_path,
                     sf_error *err);
/* Gives the staged files their names, once all are on disk. If one fails, none keeps its name. */
sf_status commit_files(sf_error *err);

#endif
