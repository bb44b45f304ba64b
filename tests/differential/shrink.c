#include "shrink.h"

#include "graph/bind_plan.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

void *shared_memory(size_t bytes) {
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) abort();
  return memory;
}

void start_watchdog(void) { alarm(600); }

finding compare_apart(const char *text, unsigned targets, tally *counts, bool is_quiet) {
  finding *shared = shared_memory(sizeof *shared);
  fflush(NULL);
  pid_t child = fork();
  if (!child) {
    if (is_quiet) dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
    start_watchdog();
    compare_case(text, targets, counts, shared);
    _exit(0);
  }
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) < 0) abort();
  finding found = *shared;
  munmap(shared, sizeof *shared);
  if (!status) return found;
  found.verdict = CRASHED;
  sf_describe_error(&found.detail, SF_OK, "the process ended: %s",
                    WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "a sanitizer's report");
  return found;
}

typedef struct {
  sf_arena *arena;
  SF_LIST(const char *) lines; /* a deleted one is NULL */
  finding *found;
  time_t deadline;
} shrinker;

static bool starts_with(const char *line, const char *start) {
  return line && !strncmp(line, start, strlen(start));
}

static bool is_result(const char *line) {
  return starts_with(line, "output ") || starts_with(line, "update ");
}

static const char *joined(const shrinker *s, int count) {
  sf_text text = {.arena = s->arena};
  for (int i = 0; i < count; i++)
    if (s->lines.items[i]) sf_text_add(&text, "%s\n", s->lines.items[i]);
  return sf_text_string(&text);
}

/* An edit may leave a name undefined, or a symbol that nothing binds. */
static bool is_sound(sf_arena *arena, const char *text) {
  sf_graph *graph = parse_literally(text, NULL);
  sf_bind_plan plan;
  bool binds = graph && sf_start_bind_plan(arena, graph, &plan, NULL) == SF_OK;
  sf_graph_destroy(graph);
  return binds;
}

static bool still_fails(const shrinker *s) {
  if (time(NULL) > s->deadline) return false;
  const char *text = joined(s, s->lines.count);
  if (!is_sound(s->arena, text)) return false;
  tally unused = {0};
  finding found = compare_apart(text, 1U << s->found->target, &unused, true);
  if (found.verdict != s->found->verdict || found.target != s->found->target ||
      (found.verdict == REFUSED && found.detail.status != s->found->detail.status))
    return false;
  *s->found = found;
  return true;
}

static bool try_line(shrinker *s, int position, const char *line) {
  const char *old = s->lines.items[position];
  if (old && line && !strcmp(old, line)) return false;
  s->lines.items[position] = line;
  if (still_fails(s)) return true;
  s->lines.items[position] = old;
  return false;
}

/* The name that a line such as "t3 = ..." defines, or NULL. */
static const char *defined_name(const shrinker *s, int position) {
  const char *line = s->lines.items[position];
  if (!line || !starts_with(line + strcspn(line, " "), " = ")) return NULL;
  return sf_format(s->arena, "%.*s", (int)strcspn(line, " "), line);
}

/* Makes a value the only output. */
static bool try_stopping_at(shrinker *s, int position) {
  const char *name = defined_name(s, position);
  if (!name) return false;
  const char **old = SF_COPY(s->arena, s->lines.items, s->lines.count);
  const char *output = sf_format(s->arena, "output _ = %s", name);
  int changes = 0;
  for (int i = position + 1; i < s->lines.count; i++) {
    if (!old[i] || old[i][0] == '#') continue;
    changes += !output || strcmp(old[i], output) != 0;
    s->lines.items[i] = output;
    output = NULL;
  }
  if (changes && still_fails(s)) return true;
  s->lines.items = old;
  return false;
}

static bool try_as_input(shrinker *s, int position, const char *name) {
  sf_graph *graph =
      parse_literally(sf_format(s->arena, "%soutput %s\n", joined(s, position + 1), name), NULL);
  sf_port port;
  if (!graph) return false;
  sf_graph_output(graph, sf_graph_output_count(graph) - 1, &port);
  sf_text line = {.arena = s->arena};
  sf_text_add(&line, "input %s: %s[", name, sf_dtype_short_name(port.dtype));
  for (int axis = 0; axis < port.rank; axis++)
    sf_text_add(&line, "%s%s", axis ? ", " : "", sf_sym_text(graph->env, port.sizes[axis]));
  sf_text_add(&line, "]");
  sf_graph_destroy(graph);
  return try_line(s, position, line.chars);
}

static const char *renamed(sf_arena *arena, const char *line, const char *old, const char *new) {
  sf_text text = {.arena = arena};
  for (size_t length; *line; line += length) {
    length = sf_max(strspn(line, "abcdefghijklmnopqrstuvwxyz_0123456789"), 1);
    if (length == strlen(old) && starts_with(line, old))
      sf_text_add(&text, "%s", new);
    else
      sf_text_add(&text, "%.*s", (int)length, line);
  }
  return sf_text_string(&text);
}

/* Drops a statement, and gives its users one of its operands. */
static bool try_as_operand(shrinker *s, int position, const char *name) {
  const char **old = s->lines.items;
  for (const char *at = strchr(old[position], '('); at && *at; at++) {
    if (isalnum(at[-1]) || (*at != 't' && *at != 'x') || !isdigit(at[1])) continue;
    const char *operand = sf_format(s->arena, "%.*s", 1 + (int)strspn(at + 1, "0123456789"), at);
    s->lines.items = SF_COPY(s->arena, old, s->lines.count);
    for (int i = position + 1; i < s->lines.count; i++)
      if (old[i]) s->lines.items[i] = renamed(s->arena, old[i], name, operand);
    if (try_line(s, position, NULL)) return true;
    s->lines.items = old;
  }
  return false;
}

static bool try_value(shrinker *s, int position, int start, const char *value) {
  const char *line = s->lines.items[position], *rest = line + start + strcspn(line + start, " ");
  return try_line(s, position, sf_format(s->arena, "%.*s%s%s", start, line, value, rest));
}

static bool try_smaller(shrinker *s, int position, int start) {
  long size = strtol(s->lines.items[position] + start, NULL, 10);
  const long smaller[] = {1, 2, 3, size / 16, size / 2, size / 4 * 3, size <= 40 ? size - 1 : 0};
  for (int i = 0; i < SF_COUNT(smaller); i++)
    if (smaller[i] > 0 && smaller[i] < size &&
        try_value(s, position, start, sf_format(s->arena, "%ld", smaller[i])))
      return true;
  return false;
}

static bool simplify_trial(shrinker *s, int position) {
  bool changed = false;
  for (int at = (int)strlen(TRIAL_MARK "seed="); s->lines.items[position][at]; at++) {
    const char *value = s->lines.items[position] + at + 1;
    if (value[-1] != '=') continue;
    int layout = (int)strcspn(value, ", "), all = (int)strcspn(value, " ");
    if (layout == all)
      while (try_smaller(s, position, at + 1)) changed = true;
    else if (!starts_with(value, "dense,whole"))
      changed |= try_value(s, position, at + 1, "dense,whole") ||
                 try_value(s, position, at + 1, sf_format(s->arena, "%.*s,whole", layout, value)) ||
                 try_value(s, position, at + 1,
                           sf_format(s->arena, "dense%.*s", all - layout, value + layout));
  }
  return changed;
}

static bool simplify_line(shrinker *s, int position) {
  const char *line = s->lines.items[position], *name = defined_name(s, position);
  if (!line) return false;
  if (try_line(s, position, NULL)) return true;
  if (name) return try_as_input(s, position, name) || try_as_operand(s, position, name);
  if (starts_with(line, TRIAL_MARK)) return simplify_trial(s, position);
  const char *strides = is_result(line) ? strstr(line, " strides ") : NULL;
  return strides && try_line(s, position, sf_format(s->arena, "%.*s", (int)(strides - line), line));
}

const char *shrink(sf_arena *arena, const char *text, finding *found, int seconds) {
  shrinker s = {arena, .found = found, .deadline = time(NULL) + seconds};
  for (const char *at = text; *at; at += strcspn(at, "\n"), at += *at == '\n')
    SF_PUSH(arena, s.lines, sf_format(arena, "%.*s", (int)strcspn(at, "\n"), at));
  for (int i = 0; i < s.lines.count; i++)
    if (starts_with(s.lines.items[i], TRIAL_MARK)) try_line(&s, i, NULL);
  for (bool changed = true; changed;) {
    changed = false;
    for (int i = 1; i < s.lines.count && !changed; i++) changed = try_stopping_at(&s, i);
    for (int i = s.lines.count - 1; i > 0; i--) changed |= simplify_line(&s, i);
  }
  return joined(&s, s.lines.count);
}
