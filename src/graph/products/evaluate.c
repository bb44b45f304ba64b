/* evaluate.c: products by their definitions, in plain loops. Floats are computed in float64 and
 * rounded once. It shares nothing with their expansions, for which it is the reference. */
#include "base/scalar.h"
#include "graph/products/products.h"

#include <math.h>
#include <stdlib.h>

/* NOLINTBEGIN(clang-analyzer-core.NullDereference): the builder fills the slots that are needed */

/* A row-major copy of a tensor. An empty slot has no tensor. */
typedef struct {
  const sf_tensor *tensor;
  sf_scalar *at;
} array;

static int64_t count_of(const sf_tensor *tensor, int axes) {
  uint64_t count = 1; /* may wrap on the way to an axis of size 0 */
  for (int axis = 0; axis < axes; axis++) count *= (uint64_t)tensor->sizes[axis];
  return (int64_t)count;
}

static int64_t from_end(const sf_tensor *tensor, int back) {
  return back <= tensor->rank ? tensor->sizes[tensor->rank - back] : 1;
}

static char *address(const sf_tensor *tensor, int64_t position) {
  int64_t offset = 0;
  for (int axis = tensor->rank - 1; axis >= 0; position /= tensor->sizes[axis--])
    offset += position % tensor->sizes[axis] * tensor->strides[axis];
  return (char *)tensor->data + offset * sf_dtype_bytes(tensor->dtype);
}

/* The element of x that broadcasts to this position of a shape. */
static sf_scalar *broadcast_at(array x, const sf_tensor *shape, int64_t position) {
  int64_t offset = 0, stride = 1;
  for (int back = 1; back <= x.tensor->rank; position /= from_end(shape, back++)) {
    offset += position % from_end(x.tensor, back) * stride;
    stride *= from_end(x.tensor, back);
  }
  return &x.at[offset];
}

static void add_term(bool is_float, sf_scalar *sum, sf_scalar a, sf_scalar b) {
  if (is_float)
    sum->real += a.real * b.real;
  else
    sum->integer = (int64_t)((uint64_t)sum->integer + (uint64_t)a.integer * (uint64_t)b.integer);
}

static sf_scalar factor(bool is_float, sf_factor given) {
  return is_float ? (sf_scalar){.real = given.is_given ? given.value : 1} : (sf_scalar){1};
}

static void matmul(const sf_matmul_attributes *by, const array *in, array out) {
  bool is_float = sf_is_float(out.tensor->dtype);
  int64_t m = from_end(out.tensor, 2), n = from_end(out.tensor, 1), k = from_end(in->tensor, 1);
  for (int64_t at = 0; at < count_of(out.tensor, out.tensor->rank); at++) {
    sf_scalar sum = {0};
    for (int64_t i = 0; i < k; i++)
      add_term(is_float, &sum, in[SF_LEFT].at[at / n * k + i],
               in[SF_RIGHT].at[(at / (m * n) * k + i) * n + at % n]);
    add_term(is_float, &out.at[at], sum, factor(is_float, by->alpha));
    if (in[SF_BIAS].tensor && factor(true, by->beta).real != 0)
      add_term(is_float, &out.at[at], *broadcast_at(in[SF_BIAS], out.tensor, at),
               factor(is_float, by->beta));
  }
}

static void scaled_matmul(const array *in, array out) {
  matmul(&(sf_matmul_attributes){0}, (array[SF_BIAS + 1]){in[SF_LEFT], in[SF_RIGHT]}, out);
  for (int64_t at = 0; in[SF_LEFT_SCALE].tensor && at < count_of(out.tensor, 2); at++) {
    for (int slot = SF_LEFT_SCALE; slot <= SF_RIGHT_SCALE; slot++)
      out.at[at].real *= broadcast_at(in[slot], out.tensor, at)->real;
    if (in[SF_BIAS].tensor) out.at[at].real += broadcast_at(in[SF_BIAS], out.tensor, at)->real;
  }
}

static void grouped_matmul(const array *in, array out) {
  enum { ROWS, COLUMNS, DEPTH };
  int64_t m = from_end(out.tensor, 2), n = from_end(out.tensor, 1), k = from_end(in->tensor, 1);
  int axis = out.tensor->rank == 3 ? DEPTH : in[SF_LEFT].tensor->rank == 3 ? COLUMNS : ROWS;
  for (int64_t group = 0; group < in[SF_OFFSETS].tensor->sizes[0]; group++) {
    int64_t start[3] = {0}, end[] = {m, n, k};
    start[axis] = group ? sf_max(in[SF_OFFSETS].at[group - 1].integer, 0) : 0;
    end[axis] = sf_min(in[SF_OFFSETS].at[group].integer, end[axis]);
    const sf_scalar *a = in[SF_LEFT].at + (axis == COLUMNS ? group * m * k : 0);
    const sf_scalar *b = in[SF_RIGHT].at + (axis == ROWS ? group * k * n : 0);
    sf_scalar *sums = out.at + (axis == DEPTH ? group * m * n : 0);
    for (int64_t row = start[ROWS]; row < end[ROWS]; row++)
      for (int64_t column = start[COLUMNS]; column < end[COLUMNS]; column++)
        for (int64_t i = start[DEPTH]; i < end[DEPTH]; i++)
          add_term(true, &sums[row * n + column], a[row * k + i], b[i * n + column]);
  }
}

/* One query: the first key and value of its head, and the weight that it gives to each. */
typedef struct {
  int64_t number, keys, width, value_width;
  int64_t first_key, first_value;
  sf_tensor scores; /* their shape */
  double scale, log_sum_exp, *weights;
} attention_row;

static double dot(const sf_scalar *a, const sf_scalar *b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; i++) sum += a[i].real * b[i].real;
  return sum;
}

static void add_multiple(array to, int64_t row, double times, const sf_scalar *x, int64_t count) {
  for (int64_t i = 0; to.tensor && i < count; i++) to.at[row * count + i].real += times * x[i].real;
}

static int64_t first_of_head(const attention_row *row, const sf_tensor *shared) {
  int64_t head = row->number / from_end(&row->scores, 2);
  return head / (from_end(&row->scores, 3) / from_end(shared, 3)) * row->keys;
}

static int64_t place_in_sums(const attention_row *row, array sums) {
  int64_t queries = from_end(&row->scores, 2);
  return row->number / queries * from_end(sums.tensor, 1) + row->number % queries;
}

static void weigh(const sf_attention_attributes *by, const array *in, attention_row *row) {
  double top = -INFINITY, sum = 0;
  for (int64_t j = 0; j < row->keys; j++) {
    double score = row->scale * dot(&in[SF_QUERY].at[row->number * row->width],
                                    &in[SF_KEY].at[(row->first_key + j) * row->width], row->width);
    if (in[SF_MASK].tensor) {
      sf_scalar mask = *broadcast_at(in[SF_MASK], &row->scores, row->number * row->keys + j);
      if (in[SF_MASK].tensor->dtype != SF_BOOL)
        score += mask.real;
      else if (!mask.integer)
        score = -INFINITY;
    }
    if (by->is_causal && j > row->number % from_end(&row->scores, 2)) score = -INFINITY;
    row->weights[j] = score;
    if (score > top || isnan(score)) top = score;
  }
  array given = in[SF_LOG_SUM_EXP];
  if (given.tensor) top = given.at[place_in_sums(row, given)].real;
  for (int64_t j = 0; j < row->keys; j++)
    sum += row->weights[j] = top == -INFINITY ? 0 : exp(row->weights[j] - top);
  for (int64_t j = 0; !given.tensor && sum != 0 && j < row->keys; j++) row->weights[j] /= sum;
  row->log_sum_exp = top + log(sum);
}

static void attend(const array *in, const array *out, const attention_row *row) {
  for (int64_t j = 0; j < row->keys; j++)
    add_multiple(out[0], row->number, row->weights[j],
                 &in[SF_VALUE].at[(row->first_value + j) * row->value_width], row->value_width);
  if (out[1].tensor) out[1].at[place_in_sums(row, out[1])].real = row->log_sum_exp;
}

static void attend_backward(const array *in, const array *out, const attention_row *row) {
  int64_t width = row->width, value_width = row->value_width;
  const sf_scalar *gradient = &in[SF_OUTPUT_GRADIENT].at[row->number * value_width];
  const sf_scalar *values = &in[SF_VALUE].at[row->first_value * value_width];
  double mean = 0;
  for (int64_t j = 0; j < row->keys; j++)
    mean += row->weights[j] * dot(gradient, values + j * value_width, value_width);
  if (in[SF_OUTPUT].tensor)
    mean = dot(gradient, &in[SF_OUTPUT].at[row->number * value_width], value_width);
  for (int64_t j = 0; j < row->keys; j++) {
    double of_score =
        row->weights[j] * (dot(gradient, values + j * value_width, value_width) - mean);
    add_multiple(out[SF_QUERY], row->number, of_score * row->scale,
                 &in[SF_KEY].at[(row->first_key + j) * width], width);
    add_multiple(out[SF_KEY], row->first_key + j, of_score * row->scale,
                 &in[SF_QUERY].at[row->number * width], width);
    add_multiple(out[SF_VALUE], row->first_value + j, row->weights[j], gradient, value_width);
    if (out[SF_MASK].tensor)
      broadcast_at(out[SF_MASK], &row->scores, row->number * row->keys + j)->real += of_score;
  }
}

static void attention(sf_arena *scratch, const sf_product *product, const array *in,
                      const array *out) {
  const sf_tensor *query = in[SF_QUERY].tensor;
  const sf_attention_attributes *by = &product->attention;
  bool is_forward = product->op == SF_OP_ATTENTION;
  attention_row row = {.keys = from_end(in[SF_KEY].tensor, 2),
                       .width = from_end(query, 1),
                       .value_width = from_end(in[SF_VALUE].tensor, 1),
                       .scores = *query};
  row.scores.sizes[query->rank - 1] = row.keys;
  row.scale = by->scale.is_given ? by->scale.value : 1 / sqrt((double)sf_max(row.width, 1));
  row.weights = SF_NEW(scratch, double, row.keys);
  for (int64_t i = 0; is_forward && out[1].tensor && i < count_of(out[1].tensor, query->rank - 1);
       i++)
    out[1].at[i].real = INFINITY;
  for (; row.number < count_of(query, query->rank - 1); row.number++) {
    row.first_key = first_of_head(&row, in[SF_KEY].tensor);
    row.first_value = first_of_head(&row, in[SF_VALUE].tensor);
    weigh(by, in, &row);
    (is_forward ? attend : attend_backward)(in, out, &row);
  }
}

/* The three sides of a convolution that is not transposed. */
enum { SOURCE, WEIGHT, RESULT };

/* The position in one channel of the source that a tap reads for a place, or -1 in the padding. */
static int64_t tapped(const sf_convolution_attributes *by, const array *sides, int64_t place,
                      int64_t tap) {
  int64_t position = 0, stride = 1;
  for (int axis = sides[SOURCE].tensor->rank - 1; axis >= 2; axis--) {
    int64_t places = sides[RESULT].tensor->sizes[axis], taps = sides[WEIGHT].tensor->sizes[axis];
    int64_t at = place % places * by->stride[axis - 2] + tap % taps * by->dilation[axis - 2] -
                 by->padding[axis - 2];
    if (at < 0 || at >= sides[SOURCE].tensor->sizes[axis]) return -1;
    position += at * stride;
    stride *= sides[SOURCE].tensor->sizes[axis];
    place /= places, tap /= taps;
  }
  return position;
}

static int64_t area_of(const sf_tensor *tensor) {
  return from_end(tensor, 1) * (tensor->rank > 3 ? from_end(tensor, 2) : 1) *
         (tensor->rank > 4 ? from_end(tensor, 3) : 1);
}

/* Adds to one side the products of the other two. */
static void contract(const sf_convolution_attributes *by, const array *sides, int into) {
  const sf_tensor *result = sides[RESULT].tensor, *source = sides[SOURCE].tensor;
  int64_t places = area_of(result), taps = area_of(sides[WEIGHT].tensor);
  int64_t channels = result->sizes[1], depth = sides[WEIGHT].tensor->sizes[1];
  for (int64_t at = 0; at < count_of(result, result->rank); at++) {
    int64_t channel = at / places % channels, image = at / places / channels;
    int64_t first = image * source->sizes[1] + channel / (channels / by->groups) * depth;
    for (int64_t tap = 0; tap < taps; tap++) {
      int64_t position = tapped(by, sides, at % places, tap);
      for (int64_t i = 0; position >= 0 && i < depth; i++) {
        sf_scalar *three[] = {&sides[SOURCE].at[(first + i) * area_of(source) + position],
                              &sides[WEIGHT].at[(channel * depth + i) * taps + tap],
                              &sides[RESULT].at[at]};
        add_term(sf_is_float(result->dtype), three[into], *three[(into + 1) % 3],
                 *three[(into + 2) % 3]);
      }
    }
  }
}

static void convolution(const sf_product *product, const array *in, const array *out) {
  const sf_convolution_attributes *by = &product->convolution;
  bool is_forward = product->op == SF_OP_CONVOLUTION, is_float = sf_is_float(in->tensor->dtype);
  int x = by->is_transposed ? RESULT : SOURCE, y = RESULT - x;
  array whole = is_forward ? out[0] : in[SF_IMAGE_GRADIENT];
  for (int slot = SF_IMAGE; slot <= SF_WEIGHT; slot++) {
    if (!out[slot].tensor) continue;
    array sides[3] = {[WEIGHT] = in[SF_WEIGHT]};
    int into = is_forward ? y : slot == SF_IMAGE ? x : WEIGHT;
    sides[x] = in[SF_IMAGE];
    sides[y] = whole;
    sides[into] = out[slot];
    contract(by, sides, into);
  }
  array bias = (is_forward ? in : out)[SF_BIAS];
  for (int64_t at = 0; bias.tensor && at < count_of(whole.tensor, whole.tensor->rank); at++) {
    sf_scalar *two[] = {&bias.at[at / area_of(whole.tensor) % whole.tensor->sizes[1]],
                        &whole.at[at]};
    add_term(is_float, two[is_forward], *two[!is_forward], factor(is_float, (sf_factor){0}));
  }
}

static array zeros_like(sf_arena *scratch, const sf_tensor *tensor) {
  return (array){tensor, SF_NEW(scratch, sf_scalar, count_of(tensor, tensor->rank))};
}

typedef struct {
  int64_t integer, place;
  double real;
  int direction;
} ranked;

static int by_value_and_place(const void *first, const void *second) {
  const ranked *a = first, *b = second;
  int order = (a->integer > b->integer) - (a->integer < b->integer) + (a->real > b->real) -
              (a->real < b->real) + !!isnan(a->real) - !!isnan(b->real);
  return order ? order * a->direction : (a->place > b->place) - (a->place < b->place);
}

static void sort(sf_arena *scratch, const sf_sort_attributes *by, array x, const array *out) {
  const sf_tensor *shape = out->tensor ? out->tensor : out[SF_SORTED_PLACES].tensor;
  int64_t length = from_end(x.tensor, 1), count = from_end(shape, 1);
  bool is_float = sf_is_float(x.tensor->dtype);
  ranked *all = SF_NEW(scratch, ranked, (size_t)length);
  for (int64_t at = 0; at < count_of(shape, shape->rank); at++) {
    const sf_scalar *row = x.at + at / count * length;
    if (at % count == 0) {
      for (int64_t i = 0; i < length; i++)
        all[i] = (ranked){is_float ? 0 : row[i].integer, i, is_float ? row[i].real : 0,
                          by->is_descending ? -1 : 1};
      qsort(all, (size_t)length, sizeof *all, by_value_and_place);
    }
    int64_t place = all[at % count].place;
    if (out[SF_SORTED_VALUES].tensor) out[SF_SORTED_VALUES].at[at] = row[place];
    if (out[SF_SORTED_PLACES].tensor) out[SF_SORTED_PLACES].at[at].integer = place;
  }
}

void sf_evaluate_product(sf_arena *scratch, const sf_product *product, const sf_tensor *operands,
                         const sf_tensor *results) {
  array in[SF_MAX_PRODUCT_OPERANDS] = {0}, out[SF_MAX_PRODUCT_RESULTS] = {0};
  SF_EACH_BIT (slot, product->operands) {
    const sf_tensor *x = operands++;
    in[slot] = zeros_like(scratch, x);
    for (int64_t i = 0; i < count_of(x, x->rank); i++)
      in[slot].at[i] = sf_scalar_load(address(x, i), x->dtype);
  }
  SF_EACH_BIT (slot, product->results) out[slot] = zeros_like(scratch, results++);
  if (product->op == SF_OP_MATMUL)
    matmul(&product->matmul, in, out[0]);
  else if (product->op == SF_OP_SCALED_MATMUL)
    scaled_matmul(in, out[0]);
  else if (product->op == SF_OP_GROUPED_MATMUL)
    grouped_matmul(in, out[0]);
  else if (product->op == SF_OP_ATTENTION || product->op == SF_OP_ATTENTION_BACKWARD)
    attention(scratch, product, in, out);
  else if (product->op == SF_OP_SORT)
    sort(scratch, &product->sort, in[0], out);
  else
    convolution(product, in, out);
  SF_EACH_BIT (slot, product->results) {
    const sf_tensor *y = out[slot].tensor;
    sf_dtype wide = sf_is_float(y->dtype) ? SF_FLOAT64 : SF_INT64;
    for (int64_t i = 0; i < count_of(y, y->rank); i++)
      sf_scalar_store(address(y, i), y->dtype, sf_scalar_cast(out[slot].at[i], wide, y->dtype));
  }
}

/* NOLINTEND(clang-analyzer-core.NullDereference) */
