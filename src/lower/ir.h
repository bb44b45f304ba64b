/* ir.h: the loop IR, which both targets render.
 *
 * An instruction gives one scalar or one vector of the launch's lanes; a scalar operand of a vector
 * instruction stands for every lane. Pure instructions are interned, and sit in the outermost loop
 * that has their operands. There are no branches: accesses are predicated by a `live` operand. */
#ifndef SF_IR_H
#define SF_IR_H

#include "kernel/argument.h"
#include "schedule/schedule.h"

typedef enum {
  SF_IR_CONSTANT,
  SF_IR_ARGUMENT,   /* number `ref` */
  SF_IR_BLOCK,      /* the flat block number */
  SF_IR_THREAD,     /* along dimension `ref` */
  SF_IR_ROW_WINDOW, /* an epilogue's first row, or with a `ref` of 1 the end of its rows */
  SF_IR_TILE,       /* an epilogue's, as a byte offset in shared memory */
  SF_IR_LOOP,       /* (begin, end): its counter. `scope` is its body; `ref` is an sf_unrolling */
  SF_IR_APPLY,      /* `op`; `ref` allows floats an approximation, and says that integers fit */
  SF_IR_FMA,
  SF_IR_DIVIDE,       /* (n, magic, shift) */
  SF_IR_RANDOM_WORDS, /* (seed, counter): random_bits from a multiple of 4 upwards, on a GPU */
  SF_IR_BIT_FIELD,    /* (load, first bit, width, least value): as halves; `ref` if it is signed */
  SF_IR_LANE_NUMBERS,
  SF_IR_SPLAT,
  SF_IR_LANE,       /* lane `ref` of a vector */
  SF_IR_SWAP_LANES, /* lane k takes lane k ^ ref; on a GPU, only of halves. On a CPU, with (vector,
                       places), it takes lane places[k] % lanes */
  SF_IR_SHUFFLE,    /* the same among the threads of a warp; with (value, thread), from that one */
  /* A set of lanes is a bool vector on a CPU, and the bits of an int32 on a GPU. */
  SF_IR_LANE_RANGE, /* (low, high): the set from low up to high */
  SF_IR_LANE_SET,   /* (bool): where it holds */
  SF_IR_LANE_MASK,  /* (set): as a bool vector */
  SF_IR_ANY_LANE,   /* (set) */
  SF_IR_LANE_COUNT, /* (set) */
  SF_IR_VARIABLE,   /* an array of `ref` values; with (offset), in a CPU's scratch */
  SF_IR_READ,       /* (variable, position) */
  SF_IR_WRITE,      /* (variable, position, value) */
  SF_IR_ADVANCE,    /* (address, count): so many times `ref` bytes further on */
  /* `live` is a bool for a scalar access and a set for a vector; none means always. The base is an
   * address, or in shared memory a byte offset. A lane that is not live loads anything. */
  SF_IR_LOAD,        /* (base, offset, live, and for a GPU's unaligned vector the offset's phase) */
  SF_IR_LOAD_WINDOW, /* (base, offset, places, last, those that exist): see vector_memory.h */
  SF_IR_STORE,       /* (base, offset, live, value), combined by `op` */
  SF_IR_SEND,        /* (base, offset, live, value, block of the cluster, mailbox) */
  SF_IR_PREFETCH,    /* (base, offset, and on a GPU live) */
  SF_IR_STAGE,       /* (base, offset, live, shared base, shared offset): starts a 16-byte copy */
  SF_IR_YIELD,       /* (vector): part `ref` of a prologue's run */
  SF_IR_FAULT,       /* (record, is faulty, index, limit) */
  SF_IR_SYNC         /* of kind `ref` */
} sf_code;

enum { SF_ON_CPU = 1, SF_ON_GPU = 2, SF_ON_BOTH = 3 };

typedef struct {
  const char *name;
  int least_operands;
  unsigned targets;
  bool has_effect; /* and gives no value */
} sf_code_info;

const sf_code_info *sf_code_describe(sf_code code);

typedef enum { SF_ROLLED, SF_UNROLLED, SF_AS_COMPILER_LIKES } sf_unrolling;

/* In the `ref` of an access. */
enum { SF_IN_SHARED = 1, SF_CONTIGUOUS = 2, SF_ALIGNED = 4 };

typedef enum {
  SF_SYNC_BLOCK,
  SF_SYNC_OPEN_MAILBOXES, /* (count), at the start of shared memory */
  SF_SYNC_AWAIT_CLUSTER,  /* until every block has opened its own */
  SF_SYNC_RECEIVE,        /* (mailbox, bytes, parity of the times that it was used) */
  SF_SYNC_STAGED,
  SF_SYNC_ISSUED /* the loads before it are under way before any work that follows */
} sf_sync;

/* Instructions are positions in a list, where 0 stands for none. */
typedef struct {
  sf_scalar constant;
  sf_code code;
  sf_op op;
  sf_dtype dtype;
  int is_vector;
  int operands[6];
  int ref;
  int scope; /* when emitting: the outermost that it may sit in */
  int is_used, unused;
} sf_instruction;

typedef struct {
  int parent, loop;
  bool is_open;
  SF_LIST(int) body;
} sf_scope;

/* One launch. */
typedef struct {
  sf_arena *arena;
  bool is_cuda;
  int lanes;
  sf_dtype index; /* the type of counters and offsets */
  SF_LIST(sf_instruction) instructions;
  SF_LIST(sf_scope) scopes; /* the first is the kernel's body */
  SF_LIST(sf_argument) arguments;
  int scope;
  sf_map interned;

  sf_sym blocks, threads[3], cluster, shared_bytes;
  const sf_tiling *tiling; /* of an epilogue, whose threads have one flat number; or NULL */
  bool is_prologue;
  int staged_form;                  /* of a prologue: see sf_staged_form */
  int most_threads, least_resident; /* threads of a block; blocks of a multiprocessor */
} sf_ir;

static inline const sf_instruction *sf_instruction_of(const sf_ir *ir, int id) {
  return &ir->instructions.items[id];
}
static inline sf_dtype sf_type_of(const sf_ir *ir, int id) {
  return sf_instruction_of(ir, id)->dtype;
}
static inline bool sf_is_vector(const sf_ir *ir, int id) {
  return sf_instruction_of(ir, id)->is_vector;
}

void sf_ir_start(sf_ir *ir, sf_arena *arena, bool is_cuda, int lanes, sf_dtype index);
/* Sets `is_used` on what leads to an effect. */
void sf_ir_finish(sf_ir *ir);

int sf_ir_pure(sf_ir *ir, sf_instruction instruction);
/* Appends to the innermost open loop. */
int sf_ir_here(sf_ir *ir, sf_instruction instruction);
/* Appends to the kernel's body, before any loop that is open. */
int sf_ir_outside(sf_ir *ir, sf_instruction instruction);
int sf_ir_open_loop(sf_ir *ir, int begin, int end, sf_unrolling unrolling);
void sf_ir_close_loop(sf_ir *ir);

int sf_ir_constant(sf_ir *ir, sf_dtype dtype, sf_scalar value);
int sf_ir_index(sf_ir *ir, int64_t value);
int sf_ir_argument(sf_ir *ir, sf_dtype dtype, sf_argument argument);
int sf_ir_splat(sf_ir *ir, int value);
int sf_ir_lane(sf_ir *ir, int value, int lane);
int sf_ir_swap_lanes(sf_ir *ir, int vector, int distance);
int sf_ir_lane_range(sf_ir *ir, int low, int high);
int sf_ir_cast(sf_ir *ir, int value, sf_dtype dtype);
/* Any pointwise operator but the casts. Halves go through float32 where the target needs it. */
int sf_ir_apply(sf_ir *ir, sf_op op, const int *operands, bool may_approximate);
/* Integers must not overflow here, wherever the result counts. */
int sf_ir_op(sf_ir *ir, sf_op op, int a, int b);
/* For a vector that holds one scalar where a condition holds and another elsewhere: the three. */
const int *sf_ir_two_values(const sf_ir *ir, int value);
int sf_ir_select(sf_ir *ir, int condition, int a, int b);
/* Of two conditions or two sets, either of which may be none. */
int sf_ir_both(sf_ir *ir, int a, int b);
/* n / divisor, for n >= 0. */
int sf_ir_divide(sf_ir *ir, int n, sf_argument divisor);
void sf_ir_sync(sf_ir *ir, sf_sync kind);

void sf_print_ir(sf_text *text, sf_env *env, const sf_ir *ir);
sf_status sf_verify_ir(const sf_ir *ir, sf_error *err);

#endif
