/* Prints the embedding of some token ids, from the bundle that export_minilm.py writes. */
#include "tokens.h"

int main(int count, char **words) {
  int64_t ids[MOST_TOKENS], mask[MOST_TOKENS];
  int length = read_tokens(count, words, ids);
  for (int i = 0; i < length; i++) mask[i] = 1;

  sf_program *model;
  require(sf_load(words[1], NULL, &model, &err));
  sf_datum arguments[] = {row_of(model, ids, length), row_of(model, mask, length)}, embedding;
  require(sf_run(model, NULL, 2, arguments, &embedding, &err));
  bring_back(&embedding.tensor);
  for (int64_t i = 0; i < embedding.tensor.sizes[1]; i++)
    printf("%s%.6f", i ? " " : "", ((float *)embedding.tensor.data)[i]);
  printf("\n");

  sf_release(&embedding.tensor);
  sf_release(&arguments[0].tensor);
  sf_release(&arguments[1].tensor);
  sf_program_destroy(model);
  return 0;
}
