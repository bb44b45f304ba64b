/* parse.c: from text or a file to a graph, or to an error that points at the fault. */
#include "graph/text/reader.h"
#include "shapefuse/text.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum { SHOWN_BEFORE = 80, SHOWN_AFTER = 40 };

static bool continues_character(char c) { return (c & 0xc0) == 0x80; }

static int characters(const char *from, const char *to) {
  int count = 0;
  for (; from < to; from++) count += !continues_character(*from);
  return count;
}

static void point_at_fault(const char *text, const sf_reader *in, const char *source) {
  const char *line_start = text;
  int line = 1;
  for (const char *at = text; at < in->at; at++) {
    if (*at != '\n') continue;
    line++;
    line_start = at + 1;
  }
  /* Bytes that are not printable ASCII are shown as '?', one for each character. */
  char shown[SHOWN_BEFORE + SHOWN_AFTER + 1];
  const char *first = in->at - sf_min(in->at - line_start, SHOWN_BEFORE);
  const char *last = in->at + sf_min(in->end - in->at, SHOWN_AFTER);
  int length = 0;
  for (const char *at = first; at < last && *at != '\n'; at++) {
    if (!continues_character(*at))
      shown[length++] = (char)(*at == '\t' ? ' ' : *at >= ' ' && *at <= '~' ? *at : '?');
  }
  sf_error cause = *in->err;
  sf_describe_error(in->err, cause.status, "%.300s:%d:%d: %.1300s\n  %.*s\n  %*s", source, line,
                    characters(line_start, in->at) + 1, cause.message, length, shown,
                    characters(first, in->at) + 1, "^");
}

static sf_status too_long(const char *source, sf_error *err) {
  return sf_fail(err, SF_ERR_LIMIT, "%s is over the limit of %d MiB of text. Split the program.",
                 source, SF_MAX_TEXT_BYTES >> 20);
}

static sf_status normalise(sf_reader *in) {
  sf_status status;
  SF_RESCUED(status, sf_normalise_text(in), sf_out_of_memory(in->err));
  return status;
}

sf_status sf_parse_into(sf_graph *graph, const char *text, size_t length, const char *source,
                        sf_error *err) {
  if (!source) source = "<text>";
  if (length > SF_MAX_TEXT_BYTES) return too_long(source, err);
  if (!text) text = "", length = 0;
  sf_arena arena = {0};
  sf_reader in = {.arena = &arena, .graph = graph, .err = err, .at = text, .end = text + length};
  sf_status status = normalise(&in);
  const char *start = in.at;
  if (status == SF_OK) status = sf_read_program(&in);
  if (status != SF_OK && err) point_at_fault(start, &in, source);
  sf_arena_free(&arena);
  return status;
}

sf_status sf_graph_parse(const char *text, size_t length, const char *source, sf_graph **out_graph,
                         sf_error *err) {
  sf_env *env = sf_env_create();
  sf_graph *graph = sf_graph_create(env);
  sf_env_release(env);
  if (!graph) return sf_out_of_memory(err);
  sf_status status = sf_parse_into(graph, text, length, source, err);
  if (status == SF_OK)
    *out_graph = graph;
  else
    sf_graph_destroy(graph);
  return status;
}

static sf_status unreadable(const char *path, sf_error *err) {
  return sf_fail(err, SF_ERR_IO, "cannot read %s: %s", path, strerror(errno));
}

/* Reads to the end without asking for the size, so that a pipe works too. */
static sf_status parse_stream(FILE *file, const char *path, sf_arena *arena, sf_graph **out_graph,
                              sf_error *err) {
  char *text = NULL;
  size_t length = 0;
  for (size_t room = 4096; !feof(file); room = (size_t)sf_min(4 * room, SF_MAX_TEXT_BYTES + 1)) {
    char *larger = sf_arena_alloc(arena, room);
    if (length) memcpy(larger, text, length);
    text = larger;
    length += fread(text + length, 1, room - length, file);
    if (ferror(file)) return unreadable(path, err);
    if (length > SF_MAX_TEXT_BYTES) return too_long(path, err);
  }
  return sf_graph_parse(text, length, path, out_graph, err);
}

static sf_status rescued_stream(FILE *file, const char *path, sf_arena *arena, sf_graph **out_graph,
                                sf_error *err) {
  sf_status status;
  SF_RESCUED(status, parse_stream(file, path, arena, out_graph, err), sf_out_of_memory(err));
  return status;
}

sf_status sf_graph_load(const char *path, sf_graph **out_graph, sf_error *err) {
  if (!path) return sf_fail(err, SF_ERR_INVALID, "the path of a .sf file is NULL");
  FILE *file = fopen(path, "rbe");
  if (!file) return unreadable(path, err);
  sf_arena arena = {0};
  sf_status status = rescued_stream(file, path, &arena, out_graph, err);
  sf_arena_free(&arena);
  fclose(file);
  return status;
}
