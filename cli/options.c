#include "options.h"

#include "read/number.h"

#include <errno.h>
#include <getopt.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
  ON_DEVICES = FOR_RUN | FOR_EXPLAIN | FOR_BENCH | FOR_KMEANS,
  ON_TABLES = FOR_RUN | FOR_KMEANS
};

/* An option without a letter has a code above the letters. */
enum {
  DEVICE = 256,
  SOURCES,
  SECONDS,
  ITERATIONS,
  TOLERANCE,
  STARTS,
  SEED,
  START_FILE,
  DTYPE,
  FORMAT,
  COLUMNS,
  DELIMITER,
  DECIMAL,
  HEADER,
  NO_HEADER,
  SKIP,
  TOTALS
};

static const struct {
  int code;
  unsigned commands;
  const char *name, *value, *help;
} table[] = {
    {'k', FOR_KMEANS, "clusters", "K", "how many clusters to find (required)"},
    {'o', FOR_RUN | FOR_KMEANS, "output", "DIR", "the folder to write to (default: .)"},
    {'o', FOR_EXPLAIN, "output", "PAGE.html", "save an HTML page instead of printing"},
    {DEVICE, ON_DEVICES, "device", "DEVICE", "cpu (default), cuda or cuda:N"},
    {SOURCES, FOR_EXPLAIN, "source", NULL, "print each kernel's source too"},
    {SECONDS, FOR_BENCH, "seconds", "S", "how long to measure (default: 1)"},
    {ITERATIONS, FOR_KMEANS, "iterations", "N", "the most to run from one start (default: 300)"},
    {TOLERANCE, FOR_KMEANS, "tolerance", "T",
     "stop at moves this small, as scikit-learn's tol (default: 1e-4)"},
    {STARTS, FOR_KMEANS, "starts", "N", "keep the best of N k-means++ starts (default: 1)"},
    {SEED, FOR_KMEANS, "seed", "N", "the seed of those starts (default: 0)"},
    {START_FILE, FOR_KMEANS, "init", "FILE", "start from the K centres in this file"},
    {DTYPE, FOR_KMEANS, "dtype", "TYPE", "work in float64, float32, float16 or bfloat16"},
    {FORMAT, FOR_KMEANS, "format", "FORMAT", "write npy or csv (default: csv for text, else npy)"},
    {COLUMNS, ON_TABLES, "columns", "LIST",
     "CSV: use these, such as 2-4,weight (default: all with data)"},
    {DELIMITER, ON_TABLES, "delimiter", "CHAR", "CSV: one character, tab or space"},
    {DECIMAL, ON_TABLES, "decimal", "MARK", "CSV: . or ,"},
    {HEADER, ON_TABLES, "header", NULL, "CSV: the first full row names the columns"},
    {NO_HEADER, ON_TABLES, "no-header", NULL, "CSV: the first row is data"},
    {SKIP, ON_TABLES, "skip", "N", "CSV: pass over the first N lines"},
    {TOTALS, ON_TABLES, "totals", "ACTION", "CSV: drop or keep the lines that look like totals"},
    {'q', ON_TABLES, "quiet", NULL, "print no progress and no notes"},
    {'h', ON_DEVICES | FOR_OTHERS, "help", NULL, "show this help"},
};

void print_options(audience command) {
  for (int i = 0; i < COUNT(table); i++) {
    if (!(table[i].commands & command)) continue;
    char letter[] = {'-', (char)table[i].code, ',', '\0'}, form[40];
    snprintf(form, sizeof form, "--%s %s", table[i].name, table[i].value ? table[i].value : "");
    printf("  %3s %-19s %s\n", table[i].code < DEVICE ? letter : "", form, table[i].help);
  }
}

bool parse_integer(const char *text, int64_t *out_value) {
  /* Here 1,000 could as well be a list, or have a decimal comma. */
  return !text[strspn(text, "0123456789+-.eE")] &&
         read_integer((cell){text, strlen(text)}, '.', out_value);
}

bool parse_real(const char *text, double *out_value) {
  char *end;
  errno = 0;
  *out_value = strtod(text, &end);
  return end != text && !*end && !(errno && isinf(*out_value));
}

/* Each of these gives NULL, or what the value should have been. */

static const char *read_count(const char *text, int64_t least, int64_t *out_value) {
  if (parse_integer(text, out_value) && *out_value >= least) return NULL;
  return least ? "a whole number from 1 up" : "a whole number from 0 up";
}

static const char *read_amount(const char *text, double *out_value) {
  return parse_real(text, out_value) && *out_value >= 0 && isfinite(*out_value)
             ? NULL
             : "a number from 0 up";
}

static const char *read_device(const char *text, sf_device *out_device) {
  int64_t index = 0;
  bool is_cuda = !strcmp(text, "cuda") || (!strncmp(text, "cuda:", 5) &&
                                           !read_count(text + 5, 0, &index) && index <= INT32_MAX);
  *out_device = (sf_device){is_cuda ? SF_DEVICE_CUDA : SF_DEVICE_CPU, (int)index};
  return is_cuda || !strcmp(text, "cpu") ? NULL : "cpu, cuda or cuda:N";
}

static const char *read_dtype(const char *text, sf_dtype *out_dtype) {
  for (*out_dtype = SF_FLOAT16; *out_dtype <= SF_FLOAT64; ++*out_dtype)
    if (!strcmp(text, sf_dtype_name(*out_dtype))) return NULL;
  return "float64, float32, float16 or bfloat16";
}

static const char *read_delimiter(const char *text, char *out_delimiter) {
  bool is_tab = !strcmp(text, "tab") || !strcmp(text, "\\t"), is_space = !strcmp(text, "space");
  *out_delimiter = is_tab ? '\t' : is_space ? ' ' : *text;
  return is_tab || is_space || (strlen(text) == 1 && !strchr("\"\r\n", *text))
             ? NULL
             : "one character, tab or space";
}

static const char *apply(int code, const char *value, request *asked) {
  switch (code) {
  case 'k': return read_count(value, 1, &asked->clusters);
  case 'o': asked->output = value; return *value ? NULL : "a path";
  case 'q': asked->is_quiet = true; return NULL;
  case DEVICE: return read_device(value, &asked->device);
  case SOURCES: asked->with_sources = true; return NULL;
  case SECONDS: return read_amount(value, &asked->seconds);
  case ITERATIONS: return read_count(value, 1, &asked->iterations);
  case TOLERANCE: return read_amount(value, &asked->tolerance);
  case STARTS: return read_count(value, 1, &asked->starts);
  case SEED: return read_count(value, 0, &asked->seed);
  case START_FILE: asked->start_file = value; return NULL;
  case DTYPE: return read_dtype(value, &asked->dtype);
  case FORMAT:
    asked->format = strcmp(value, "csv") ? FORMAT_NPY : FORMAT_CSV;
    return asked->format == FORMAT_CSV || !strcmp(value, "npy") ? NULL : "npy or csv";
  case COLUMNS: asked->csv.columns = value; return NULL;
  case DELIMITER: return read_delimiter(value, &asked->csv.delimiter);
  case DECIMAL:
    asked->csv.decimal = *value;
    return !strcmp(value, ".") || !strcmp(value, ",") ? NULL : "a point or a comma";
  case HEADER: asked->csv.header = HEADER_PRESENT; return NULL;
  case NO_HEADER: asked->csv.header = HEADER_ABSENT; return NULL;
  case TOTALS:
    asked->csv.totals = strcmp(value, "drop") ? TOTALS_KEPT : TOTALS_DROPPED;
    return asked->csv.totals == TOTALS_DROPPED || !strcmp(value, "keep") ? NULL : "drop or keep";
  default: return read_count(value, 0, &asked->csv.skip);
  }
}

static const char *name_of(int code) {
  int i = 0;
  while (table[i].code != code) i++;
  return table[i].name;
}

sf_status read_options(audience command, int count, char **words, request *out_request,
                       bool *out_wants_help, sf_error *err) {
  struct option names[COUNT(table) + 1] = {{0}}, *name = names;
  char letters[2 * COUNT(table) + 2] = ":", *letter = letters + 1;
  for (int i = 0; i < COUNT(table); i++) {
    if (!(table[i].commands & command)) continue;
    *name++ = (struct option){table[i].name, table[i].value != NULL, NULL, table[i].code};
    if (table[i].code >= DEVICE) continue;
    *letter++ = (char)table[i].code;
    if (table[i].value) *letter++ = ':';
  }
  *out_request = (request){
      .seconds = 1, .iterations = 300, .starts = 1, .tolerance = 1e-4, .dtype = SF_DTYPE_COUNT};
  *out_wants_help = false;
  for (int code; (code = getopt_long(count, words, letters, names, NULL)) != -1;) {
    if (code == ':') return fail(err, SF_ERR_INVALID, "%s needs a value", words[optind - 1]);
    if (code == '?' && optopt && optopt < DEVICE)
      return fail(err, SF_ERR_INVALID, "unknown option -%c", optopt);
    if (code == '?') return fail(err, SF_ERR_INVALID, "unknown option %s", words[optind - 1]);
    *out_wants_help |= code == 'h';
    const char *wanted = code == 'h' ? NULL : apply(code, optarg, out_request);
    if (wanted)
      return fail(err, SF_ERR_INVALID, "--%s takes %s, not '%s'", name_of(code), wanted, optarg);
  }
  out_request->operands = words + optind;
  out_request->operand_count = count - optind;
  return SF_OK;
}
