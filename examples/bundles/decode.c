/* Prints the token ids that follow a prompt's, from the bundle that export_smollm2.py writes. */
#include "tokens.h"

enum { NEW_TOKENS = 32, END_OF_TURN = 2 };

int main(int count, char **words) {
  int64_t ids[MOST_TOKENS];
  int length = read_tokens(count, words, ids);

  sf_program *model;
  require(sf_load(words[1], NULL, &model, &err));
  /* The model remembers earlier calls, so after the prompt each takes only the newest token. */
  for (int made = 0; made < NEW_TOKENS; made++, length = 1) {
    sf_datum tokens = row_of(model, ids, length), next;
    require(sf_run(model, NULL, 1, &tokens, &next, &err));
    bring_back(&next.tensor);
    ids[0] = *(int64_t *)next.tensor.data;
    sf_release(&next.tensor);
    sf_release(&tokens.tensor);
    if (ids[0] == END_OF_TURN) break;
    printf("%s%lld", made ? " " : "", (long long)ids[0]);
    fflush(stdout);
  }
  printf("\n");
  sf_program_destroy(model);
  return 0;
}
