/* reader.h: the tokens of .sf text, and the parts of its parser.
 *
 * Everything here runs under a rescuer. A failure leaves `at` on the fault. */
#ifndef SF_TEXT_READER_H
#define SF_TEXT_READER_H

#include "graph/build.h"

enum { SF_TEXT_VERSION = 1 };

typedef struct {
  sf_arena *arena;
  sf_graph *graph;
  sf_error *err;
  const char *at, *end;
  int brackets; /* open ones: inside them a line break is a blank */
  int nesting;
  sf_map values; /* by name */
  sf_map inputs; /* positions, by name */
} sf_reader;

typedef struct {
  const char *chars;
  int length; /* 0 if there is none */
} sf_name;

#define sf_fail_at(in, where, ...) ((in)->at = (where), sf_fail((in)->err, __VA_ARGS__))

/* Turns UTF-16 that a byte order mark declares into UTF-8, and every kind of line end into LF. */
sf_status sf_normalise_text(sf_reader *in);

/* Moves past blanks and comments, and gives the position of the next token. */
const char *sf_next_token(sf_reader *in);
/* These move on only if the token is next. Opening and closing brackets are counted. */
bool sf_accept(sf_reader *in, const char *token);
sf_name sf_accept_name(sf_reader *in);
/* Accepts "name =". */
sf_name sf_accept_keyword(sf_reader *in);
bool sf_name_is(sf_name name, const char *text);
/* Whether the name is a literal such as `nan`, and so cannot name a value. */
bool sf_is_reserved(sf_name name);
bool sf_dtype_named(sf_name name, sf_dtype *out_dtype);

/* Fails with "expected `what`, found ...". */
sf_status sf_unexpected(sf_reader *in, const char *what);
sf_status sf_expect(sf_reader *in, const char *token);
/* Passes on the graph's error, if it has one, as a fault at `where`. */
sf_status sf_check_built(sf_reader *in, const char *where);

/* A number, with its sign if it has one. */
typedef struct {
  bool is_real;
  sf_scalar value;
} sf_number;

bool sf_at_number(sf_reader *in);
sf_status sf_read_number(sf_reader *in, sf_number *out_number);
sf_status sf_read_integer(sf_reader *in, int64_t *out_value);
sf_status sf_read_string(sf_reader *in, const char **out_text);
sf_status sf_read_dtype(sf_reader *in, sf_dtype *out_dtype);
sf_status sf_read_size(sf_reader *in, sf_sym *out_size);

/* Reads items with commas between, and the closing bracket, after an opening one. */
typedef sf_status sf_item_reader(sf_reader *in, void *context);
sf_status sf_read_items(sf_reader *in, const char *closing, sf_item_reader *read, void *context);

typedef SF_LIST(sf_sym) sf_size_list;
typedef SF_LIST(sf_value) sf_value_list;

/* "[a, b]". With `declares`, an item that is just a new name becomes a symbol. */
sf_status sf_read_sizes(sf_reader *in, bool declares, sf_size_list *out_sizes);
/* Fails at `where` unless a list has one item for each axis. */
sf_status sf_check_per_axis(sf_reader *in, const char *where, int count, int rank);

/* A value, or a number or symbol that takes its dtype from where it is used. */
typedef struct {
  const char *where;
  sf_value value;
  sf_sym size;
  sf_number number;
} sf_text_operand;

sf_status sf_read_operand(sf_reader *in, sf_text_operand *out_term);
/* A term that has no dtype of its own gets `dtype`, or with SF_DTYPE_COUNT int64 or float32. */
sf_status sf_operand_value(sf_reader *in, sf_text_operand term, sf_dtype dtype,
                           sf_value *out_value);
sf_status sf_read_value(sf_reader *in, sf_value *out_value);
/* An sf_item_reader that appends to an sf_value_list. */
sf_status sf_read_listed_value(sf_reader *in, void *list);

/* Reads the arguments of a function that is not pointwise, after its "(". */
sf_status sf_read_function(sf_reader *in, sf_name name, sf_value *out_value);
/* The function that spells a reduce, arg_reduce or scan. */
const char *sf_reduction_name(sf_op op, sf_op combine);

/* Adds all the statements to the reader's graph. It is its own rescuer. */
sf_status sf_read_program(sf_reader *in);
/* sf_graph_parse, into an empty graph. */
sf_status sf_parse_into(sf_graph *graph, const char *text, size_t length, const char *source,
                        sf_error *err);

#endif
