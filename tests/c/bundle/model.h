/* model.h: the weights of a small block of attention and an MLP, and its value in plain C. */
#ifndef SF_TEST_MODEL_H
#define SF_TEST_MODEL_H

#include <math.h>

enum { WIDTH = 8, HIDDEN = 13, MOST_TOKENS = 40 };
enum { QUERY, KEY, VALUE, UP, DOWN, BIAS, WEIGHT_COUNT, TOKENS = WEIGHT_COUNT };

static inline float element(int tensor, int position) {
  return (float)((position * 37 + tensor * 11) % 23 - 11) / 16;
}

static inline void times_weight(const double *x, int weight, int rows, int columns, double *y) {
  for (int j = 0; j < columns; j++) {
    y[j] = 0;
    for (int i = 0; i < rows; i++) y[j] += x[i] * element(weight, i * columns + j);
  }
}

/* h = x + causal_attention(x Q, x K, x V), and the result is h + relu(h U + bias) D. */
static inline void expected_row(int token, double out[WIDTH]) {
  double x[WIDTH], query[WIDTH], key[WIDTH], value[WIDTH], mixed[WIDTH] = {0}, total = 0;
  for (int i = 0; i < WIDTH; i++) x[i] = element(TOKENS, token * WIDTH + i);
  times_weight(x, QUERY, WIDTH, WIDTH, query);
  for (int seen = 0; seen <= token; seen++) {
    double score = 0;
    for (int i = 0; i < WIDTH; i++) x[i] = element(TOKENS, seen * WIDTH + i);
    times_weight(x, KEY, WIDTH, WIDTH, key);
    times_weight(x, VALUE, WIDTH, WIDTH, value);
    for (int i = 0; i < WIDTH; i++) score += query[i] * key[i] / sqrt(WIDTH);
    for (int i = 0; i < WIDTH; i++) mixed[i] += exp(score) * value[i];
    total += exp(score);
  }
  double hidden[HIDDEN];
  for (int i = 0; i < WIDTH; i++) x[i] += mixed[i] / total;
  times_weight(x, UP, WIDTH, HIDDEN, hidden);
  for (int j = 0; j < HIDDEN; j++) hidden[j] = fmax(hidden[j] + element(BIAS, j), 0);
  times_weight(hidden, DOWN, HIDDEN, WIDTH, out);
  for (int i = 0; i < WIDTH; i++) out[i] += x[i];
}

#endif
