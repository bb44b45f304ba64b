#include "base/log.h"

#include "base/process.h"

#include <stdarg.h>
#include <stdio.h>

static const char *const topic_names[] = {"trace", "fallback", "build", "ir"};

static bool is_word(const char *text, size_t length, const char *word) {
  return strlen(word) == length && !strncmp(text, word, length);
}

bool sf_is_logged(sf_log_topic topic) {
  if ((unsigned)topic >= SF_COUNT(topic_names)) return false;
  const char *list = sf_setting("SHAPEFUSE_LOG");
  for (size_t length; list && *(list += strspn(list, ", ")); list += length) {
    length = strcspn(list, ", ");
    bool is_all = is_word(list, length, "all") || is_word(list, length, "1");
    if (is_word(list, length, topic_names[topic]) || (is_all && topic != SF_LOG_IR)) return true;
  }
  return false;
}

void sf_log_line(sf_log_topic topic, const char *line) { sf_log(topic, "%s", line); }

void sf_log_formatted(sf_log_topic topic, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  flockfile(stderr);
  fprintf(stderr, "shapefuse %s: ", topic_names[topic]);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  funlockfile(stderr);
  va_end(arguments);
}
