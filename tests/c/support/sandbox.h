/* sandbox.h: temporary files and child processes for tests. */
#ifndef SF_TEST_SANDBOX_H
#define SF_TEST_SANDBOX_H

#include "check.h"

#include <sys/types.h>

/* A path in a folder that is removed when the test ends. It stays valid. */
const char *temporary_path(const char *name);
void write_text(const char *path, const char *text, mode_t mode);
bool file_exists(const char *path);
/* How many entries a folder has. */
int count_files(const char *folder);

/* Runs `body` in a forked process, which exits with check_status(). */
pid_t start_child(void (*body)(void));
/* The status as waitpid gives it: 0 if all of the child's checks held. */
int finish_child(pid_t child);
#define CHECK_CHILD(body) CHECK_THAT(!finish_child(start_child(body)), "%s failed", #body)

#endif
