#include "records.h"

#include <iconv.h>
#include <stdlib.h>
#include <string.h>

static inline bool starts_with(const char *at, const char *end, const char *prefix) {
  return at < end && *at == *prefix && (size_t)(end - at) >= strlen(prefix) &&
         !memcmp(at, prefix, strlen(prefix));
}

static sf_status from_utf16(text_cursor *cursor, char **out_copy, sf_error *err) {
  size_t left = (size_t)(cursor->end - cursor->at), room = 2 * left;
  char *from = (char *)cursor->at, *to = *out_copy = malloc(room);
  if (!to) return out_of_memory(err);
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  bool is_open = converter != (iconv_t)-1;
  bool is_read = is_open && iconv(converter, &from, &left, &to, &room) != (size_t)-1;
  if (is_open) iconv_close(converter);
  if (!is_read)
    return fail(err, SF_ERR_INVALID,
                "the file starts as UTF-16, but cannot be read as that. Save it as UTF-8.");
  *cursor = (text_cursor){*out_copy, to, 1};
  return SF_OK;
}

sf_status open_text(const char *bytes, size_t size, text_cursor *out_cursor, char **out_copy,
                    sf_error *err) {
  text_cursor *text = out_cursor;
  *text = (text_cursor){bytes, bytes + size, 1};
  if (starts_with(text->at, text->end, "\xff\xfe") || starts_with(text->at, text->end, "\xfe\xff"))
    TRY(from_utf16(text, out_copy, err));
  while (starts_with(text->at, text->end, "\xef\xbb\xbf")) text->at += 3;
  if (text->at < text->end && memchr(text->at, '\0', (size_t)(text->end - text->at)))
    return fail(err, SF_ERR_INVALID,
                "the file is not .npy, .fvecs, UTF-8 text, or UTF-16 with a byte order mark. "
                "Unpack it if it is an archive, or save it as CSV in UTF-8.");
  return SF_OK;
}

bool is_among(cell text, const char *words) {
  for (size_t length;; words += length + 1) {
    length = strcspn(words, "|");
    if (length == text.length && !strncasecmp(words, text.chars, length)) return true;
    if (!words[length]) return false;
  }
}

static inline bool ends_line(const text_cursor *text) {
  return text->at == text->end || *text->at == '\n' || *text->at == '\r';
}

static void advance(text_cursor *text) {
  if (ends_line(text)) text->line++;
  text->at += starts_with(text->at, text->end, "\r\n") ? 2 : 1;
}

void skip_line(text_cursor *cursor) {
  while (!ends_line(cursor)) cursor->at++;
  if (cursor->at < cursor->end) advance(cursor);
}

static bool is_blank(char c) { return c == ' ' || c == '\t'; }

static void skip_blanks(text_cursor *text, char delimiter) {
  while (text->at < text->end && is_blank(*text->at) && (delimiter != '\t' || *text->at != '\t'))
    text->at++;
}

static inline bool ends_cell(const text_cursor *text, char delimiter) {
  return ends_line(text) || *text->at == delimiter || (delimiter == ' ' && is_blank(*text->at));
}

static cell trimmed(const char *start, const char *end) {
  static const char hard_space[] = "\xc2\xa0";
  while (start < end && (is_blank(*start) || starts_with(start, end, hard_space)))
    start += is_blank(*start) ? 1 : 2;
  while (start < end &&
         (is_blank(end[-1]) || (end - start > 1 && starts_with(end - 2, end, hard_space))))
    end -= is_blank(end[-1]) ? 1 : 2;
  return (cell){start, (size_t)(end - start)};
}

/* A quote closes the cell only before a delimiter, and never as half of "". */
static sf_status read_quoted(text_cursor *text, char delimiter, cell *out_cell, sf_error *err) {
  int64_t line = text->line;
  const char *start = ++text->at;
  while (text->at < text->end) {
    const char *stop = text->at;
    if (starts_with(stop, text->end, "\"\"")) {
      text->at += 2;
      continue;
    }
    advance(text);
    if (*stop != '"') continue;
    if (delimiter != ' ') skip_blanks(text, delimiter);
    if (ends_cell(text, delimiter)) {
      *out_cell = trimmed(start, stop);
      return SF_OK;
    }
    /* Running on into other lines would swallow their rows. */
    if (text->line != line) break;
  }
  return fail(err, SF_ERR_INVALID,
              "line %" PRId64 ": a quote is not closed. Close it, or remove it.", line);
}

static sf_status read_cell(text_cursor *text, char delimiter, record *into, sf_error *err) {
  if (into->count == into->capacity) {
    cell *larger = realloc(into->cells, sizeof(cell) * (size_t)(2 * into->capacity + 16));
    if (!larger) return out_of_memory(err);
    into->cells = larger;
    into->capacity = 2 * into->capacity + 16;
  }
  cell *added = &into->cells[into->count++];
  const char *start = text->at;
  into->is_last_quoted = start < text->end && *start == '"';
  if (into->count == 1) into->is_first_quoted = into->is_last_quoted;
  if (into->is_last_quoted) {
    TRY(read_quoted(text, delimiter, added, err));
  } else {
    while (!ends_cell(text, delimiter)) text->at++;
    *added = trimmed(start, text->at);
  }
  into->filled += added->length > 0;
  return SF_OK;
}

/* A spreadsheet's errors, such as #N/A and #DIV/0!, are cells. */
static bool starts_comment(const text_cursor *text) {
  static const char *const errors[] = {"#N/A",  "#DIV/",  "#VALUE!", "#REF!",
                                       "#NUM!", "#NAME?", "#NULL!"};
  if (!starts_with(text->at, text->end, "#")) return false;
  for (int i = 0; i < COUNT(errors); i++)
    if (starts_with(text->at, text->end, errors[i])) return false;
  return true;
}

sf_status next_record(text_cursor *cursor, char delimiter, record *into, sf_error *err) {
  into->filled = 0;
  while (!into->filled && cursor->at < cursor->end) {
    into->count = 0;
    into->line = cursor->line;
    skip_blanks(cursor, delimiter);
    into->is_comment = starts_comment(cursor);
    for (bool more = true; more;) {
      TRY(read_cell(cursor, delimiter, into, err));
      more = !ends_line(cursor);
      cursor->at += more;
      skip_blanks(cursor, delimiter);
      more &= delimiter != ' ' || !ends_line(cursor);
    }
    skip_line(cursor);
  }
  if (!into->filled) into->count = 0;
  return SF_OK;
}
