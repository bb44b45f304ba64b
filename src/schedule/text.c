/* Printing and reading primitives, as lines such as `i2, i3 = k.split(i1, 4)`. */
#include "schedule/list.h"

#include "shapefuse/schedule.h"

#include <stdlib.h>

static const char *const loop_types[SF_LOOP_TYPE_COUNT] = {
    "ParallelType.serial",  "ParallelType.grid_x",    "ParallelType.grid_y",
    "ParallelType.grid_z",  "ParallelType.block_x",   "ParallelType.block_y",
    "ParallelType.block_z", "ParallelType.vectorize", "ParallelType.unroll"};
static const char *const memories[] = {"MemoryType.local", "MemoryType.shared",
                                       "MemoryType.global_"};
static const char *const flags[] = {"False", "True"};
static const char digits[] = "0123456789";

void sf_print_kernel_choice(sf_text *text, int kernel) {
  sf_text_add(text, "k = fd.sched.kernel(%d)\n", kernel);
}

static void print_result(sf_text *text, const char *before, char type, int number) {
  sf_text_add(text, "%s%c%d", before, type == SF_TAKES_LOOP ? 'i' : 's', number);
}

static void print_parameter(sf_text *text, const sf_primitive *p, char type, int argument) {
  const char *before = "";
  switch (type) {
  case SF_TAKES_LOOP:
  case SF_TAKES_STAGE: print_result(text, "", type, argument); break;
  case SF_TAKES_LOOPS:
    sf_text_add(text, "[");
    for (int i = 0; i < p->loop_count; i++)
      print_result(text, i ? ", " : "", SF_TAKES_LOOP, p->loops[i]);
    sf_text_add(text, "]");
    break;
  case SF_TAKES_DIMENSIONS:
    sf_text_add(text, "[");
    SF_EACH_BIT (d, (unsigned)argument) {
      sf_text_add(text, "%s%d", before, d);
      before = ", ";
    }
    sf_text_add(text, "]");
    break;
  case SF_TAKES_SIZE:
  case SF_TAKES_WORDS:
    if (type == SF_TAKES_WORDS || !*p->text || p->text[strspn(p->text, digits)]) before = "\"";
    sf_text_add(text, "%s%s%s", before, p->text, before);
    break;
  case SF_TAKES_FLAG: sf_text_add(text, "%s", flags[argument]); break;
  case SF_TAKES_LOOP_TYPE: sf_text_add(text, "%s", loop_types[argument]); break;
  case SF_TAKES_MEMORY: sf_text_add(text, "%s", memories[argument]); break;
  default: sf_text_add(text, "%d", argument);
  }
}

void sf_print_primitive(sf_text *text, const sf_primitive *primitive) {
  const sf_signature *signature = &sf_signatures[primitive->kind];
  for (int i = 0; signature->results[i]; i++)
    print_result(text, i ? ", " : "", signature->results[i], primitive->results[i]);
  sf_text_add(text, "%sk.%s(", *signature->results ? " = " : "", signature->name);
  const int *argument = primitive->arguments;
  for (int i = 0; signature->parameters[i];
       argument += sf_is_argument(signature->parameters[i++])) {
    if (i) sf_text_add(text, ", ");
    if (signature->keywords[i]) sf_text_add(text, "%s=", signature->keywords[i]);
    print_parameter(text, primitive, signature->parameters[i], *argument);
  }
  sf_text_add(text, ")");
}

typedef struct {
  sf_primitive_list *list;
  const char *at;
  int kernel;
} reader;

/* Each of the following moves past what it reads, and returns false if that is not next. */

static bool accept(reader *in, const char *token) {
  in->at += strspn(in->at, " \t\r");
  if (strncmp(in->at, token, strlen(token)) != 0) return false;
  in->at += strlen(token);
  return true;
}

static bool read_run(reader *in, size_t length, const char **out_run) {
  *out_run = sf_format(in->list->arena, "%.*s", (int)length, in->at);
  in->at += length;
  return length;
}

static bool read_name(reader *in, const char **out_name) {
  static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";
  return accept(in, "") && read_run(in, strspn(in->at, letters), out_name);
}

static bool read_number(reader *in, int *out_number) {
  enum { MOST_DIGITS = 9 };
  const char *run = NULL;
  if (!accept(in, "") || !read_run(in, strspn(in->at, digits), &run) || strlen(run) > MOST_DIGITS)
    return false;
  *out_number = (int)strtol(run, NULL, 10);
  return true;
}

static bool read_variable(reader *in, int *out_result) {
  const char *name = NULL;
  if (!read_name(in, &name)) return false;
  for (int i = in->list->variables.count - 1; i >= 0; i--) {
    *out_result = in->list->variables.items[i].result;
    if (!strcmp(in->list->variables.items[i].name, name)) return true;
  }
  return false;
}

static bool read_choice(reader *in, int count, const char *const *choices, int *out_choice) {
  for (*out_choice = 0; *out_choice < count; ++*out_choice)
    if (accept(in, choices[*out_choice])) return true;
  return false;
}

static bool read_list(reader *in, sf_primitive *p, char type, int *out_set) {
  if (!accept(in, "[")) return false;
  for (int count = 0, item = 0; !accept(in, "]"); count++) {
    if ((count && !accept(in, ",")) || count == SF_MAX_LOOPS) return false;
    if (type == SF_TAKES_LOOPS && read_variable(in, &item))
      p->loops[p->loop_count++] = item;
    else if (type == SF_TAKES_DIMENSIONS && read_number(in, &item) && item < 31)
      *out_set |= 1 << item;
    else
      return false;
  }
  return true;
}

static bool read_parameter(reader *in, sf_primitive *p, char type, int *out_argument) {
  switch (type) {
  case SF_TAKES_LOOP:
  case SF_TAKES_STAGE: return read_variable(in, out_argument);
  case SF_TAKES_LOOPS:
  case SF_TAKES_DIMENSIONS: return read_list(in, p, type, out_argument);
  case SF_TAKES_SIZE:
  case SF_TAKES_WORDS:
    if (!accept(in, "\"")) return read_run(in, strspn(in->at, digits), &p->text);
    read_run(in, strcspn(in->at, "\"\n"), &p->text);
    return accept(in, "\"");
  case SF_TAKES_FLAG: return read_choice(in, SF_COUNT(flags), flags, out_argument);
  case SF_TAKES_LOOP_TYPE: return read_choice(in, SF_COUNT(loop_types), loop_types, out_argument);
  case SF_TAKES_MEMORY: return read_choice(in, SF_COUNT(memories), memories, out_argument);
  default: return read_number(in, out_argument);
  }
}

static bool read_call(reader *in, sf_primitive *p) {
  const char *name = NULL;
  if (!accept(in, "k.") || !read_name(in, &name) || !accept(in, "(")) return false;
  while (strcmp(sf_signatures[p->kind].name, name) != 0)
    if (++p->kind == SF_PRIMITIVE_COUNT) return false;
  const sf_signature *signature = &sf_signatures[p->kind];
  int *argument = p->arguments;
  for (int i = 0; signature->parameters[i];
       argument += sf_is_argument(signature->parameters[i++])) {
    if (i && !accept(in, ",")) return false;
    if (signature->keywords[i] && accept(in, signature->keywords[i]) && !accept(in, "="))
      return false;
    if (!read_parameter(in, p, signature->parameters[i], argument)) return false;
  }
  return accept(in, ")");
}

/* Leaves the reader where it was unless an assignment is next. Returns the number of its names. */
static size_t read_targets(reader *in, const char *out_names[2]) {
  reader ahead = *in;
  size_t count = read_name(&ahead, &out_names[0]);
  if (count && accept(&ahead, ",")) count += read_name(&ahead, &out_names[1]);
  if (!accept(&ahead, "=")) return 0;
  *in = ahead;
  return count;
}

static bool read_line_end(reader *in) {
  if (accept(in, "#")) in->at += strcspn(in->at, "\n");
  return accept(in, "\n") || !*in->at;
}

static sf_status read_line(reader *in, sf_error *err) {
  if (read_line_end(in)) return SF_OK;
  const char *line = in->at, *names[2] = {0};
  sf_primitive p = {.kernel = in->kernel};
  size_t count = read_targets(in, names);
  if (count == 1 && !strcmp(*names, "k") && accept(in, "fd.sched.kernel(")) {
    if (read_number(in, &in->kernel) && accept(in, ")") && read_line_end(in)) return SF_OK;
  } else if (read_call(in, &p) && count == strlen(sf_signatures[p.kind].results) &&
             read_line_end(in)) {
    SF_TRY(sf_append_primitive(in->list, &p, err));
    for (size_t i = 0; i < count; i++)
      SF_PUSH(in->list->arena, in->list->variables, (sf_variable){names[i], p.results[i]});
    return SF_OK;
  }
  return sf_fail(
      err, SF_ERR_SCHEDULE,
      "cannot read column %d of `%.*s`. Write a primitive with all of its parameters and "
      "results, as a printed schedule does.",
      (int)(in->at - line) + 1, (int)strcspn(line, "\n"), line);
}

sf_status sf_read_primitives(sf_primitive_list *list, const char *text, sf_error *err) {
  sf_primitive_list before = *list;
  reader in = {list, text, 0};
  sf_status status = SF_OK;
  while (*in.at && status == SF_OK) status = read_line(&in, err);
  if (status != SF_OK) *list = before;
  return status;
}
