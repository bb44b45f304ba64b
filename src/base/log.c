#include "base/log.h"

#include "base/process.h"

#include <stdarg.h>
#include <stdio.h>

static const char *const topic_names[] = {"trace", "fallback", "build"};

static bool is_word(const char *text, size_t length, const char *word) {
  return strlen(word) == length && !strncmp(text, word, length);
}

bool sf_is_logged(sf_log_topic topic) {
  if ((unsigned)topic >= SF_COUNT(topic_names)) return false;
  const char *list = sf_setting("SHAPEFUSE_LOG");
  for (size_t length; list && *(list += strspn(list, ", ")); list += length) {
    length = strcspn(list, ", ");
    if (is_word(list, length, topic_names[topic]) || is_word(list, length, "all") ||
        is_word(list, length, "1"))
      return true;
  }
  return false;
}

void sf_log_line(sf_log_topic topic, const char *line) {
  if (sf_is_logged(topic)) fprintf(stderr, "shapefuse %s: %s\n", topic_names[topic], line);
}

void sf_log_formatted(sf_log_topic topic, const char *format, ...) {
  char line[2048];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  sf_log_line(topic, line);
}
