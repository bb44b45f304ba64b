/* swapcontext makes a system call each time, so the common processors get a switch of their own:
 * push the registers that a call preserves, change stacks, and pop the other side's. */
#include "device/emulator/fiber.h"

#define SWITCH_FUNCTION(body)                                                                      \
  __asm__(".pushsection .text\n.globl sf_fiber_switch\n.hidden sf_fiber_switch\n"                  \
          ".type sf_fiber_switch, %function\n.p2align 4\nsf_fiber_switch:\n" body                  \
          ".size sf_fiber_switch, . - sf_fiber_switch\n.popsection")

#if defined(__x86_64__)

/* Six registers, the address to go on at, and the slot where a call would put a return address. */
enum { FRAME_WORDS = 8, RESUME_WORD = 6 };

SWITCH_FUNCTION("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
                "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
                "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
                "pop %rax; jmp *%rax\n");

#elif defined(__aarch64__)

enum { FRAME_WORDS = 20, RESUME_WORD = 1 };

SWITCH_FUNCTION("stp x29, x30, [sp, -160]!\n"
                "stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]\n"
                "stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]; stp d8, d9, [sp, 96]\n"
                "stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]\n"
                "mov x2, sp; str x2, [x0]; ldr x2, [x1]; mov sp, x2\n"
                "ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]\n"
                "ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]; ldp d8, d9, [sp, 96]\n"
                "ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]\n"
                "ldp x29, x30, [sp], 160\n"
                "ret\n");

#endif

#ifdef SF_HAS_OWN_SWITCH

void sf_fiber_prepare(sf_fiber *fiber, char *stack, size_t stack_bytes, void (*body)(void)) {
  uintptr_t *frame = (uintptr_t *)(stack + stack_bytes) - FRAME_WORDS;
  memset(frame, 0, FRAME_WORDS * sizeof *frame);
  frame[RESUME_WORD] = (uintptr_t)body;
  fiber->stack_pointer = frame;
}

#else

void sf_fiber_prepare(sf_fiber *fiber, char *stack, size_t stack_bytes, void (*body)(void)) {
  getcontext(fiber);
  fiber->uc_stack = (stack_t){.ss_sp = stack, .ss_size = stack_bytes};
  fiber->uc_link = NULL;
  makecontext(fiber, body, 0);
}

SF_ON_FIBER void sf_fiber_switch(sf_fiber *from, sf_fiber *to) { swapcontext(from, to); }

#endif
