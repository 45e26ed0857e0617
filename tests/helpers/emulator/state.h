/* The state of a launch, and how it faults. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* Operands index a thread's registers; constants lie below register 0. */
typedef struct { s32 code, x[15]; } Op;
typedef struct {
    u64 start, end;
    u16 *written; /* a bit for each byte, by aligned 16; null until the first store */
} Range;

typedef struct {
    const Op *code;
    const u64 *constants;
    Range *ranges; /* sorted by both ends, from an empty one at 0 */
    u8 *params, *consts;
    u64 registers, constant_count, range_count, shared_bytes, local_bytes, param_bytes, const_bytes;
    u64 seed, step_limit, detect_races;
    u64 grid[3], block[3];
    u64 fault_block[3], fault_thread[3];
    s64 fault_at, other_at;
    char message[256];
} Launch;

typedef struct { u32 offset, size, group; const Op *op; u8 data[16]; } Copy;
typedef struct Machine Machine;
typedef struct Thread Thread;

/* Carries out a warp-wide operation once every lane in the mask waits at it. */
typedef void Collective(Thread *lanes, u32 mask, const Op *op, int variant);

struct Thread {
    enum { READY, AT_BARRIER, AT_COLLECTIVE, EXITED } state;
    u32 id, index[3], carry;
    Machine *machine;
    const Op *op; /* the next to run, or the one it waits or ended at */
    u64 *r;       /* registers, then local memory; null unless the thread is under way */
    Collective *collective;
    u32 mask, variant;
    Copy *copies; /* in flight, oldest first */
    u32 copy_count, copy_capacity, groups;
};

enum { READ, WRITE, ATOMIC };

/* Who last touched a byte of shared memory in one of those ways, when, and with which operation. */
typedef u64 Stamp;

struct Machine {
    Launch launch;
    jmp_buf escape;
    u64 block_index[3], random, steps;
    u32 thread_count, idle_count;
    Range *recent[2]; /* the global ranges last used */
    u8 *shared;
    Stamp *stamps[3];
    /* The clock ticks at every synchronisation; the others are its values at the latest ones. */
    u64 clock, block_start, block_synced, warp_synced[32];
    int shared_atomics;
    u64 *idle[1024]; /* register files that no thread is using */
    Thread threads[1024];
};

__attribute__((noreturn, cold, format(printf, 3, 4)))
static void fault(Thread *t, const Op *op, const char *format, ...) {
    Machine *m = t->machine;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(m->launch.message, sizeof m->launch.message, format, arguments);
    va_end(arguments);
    m->launch.fault_at = op - m->launch.code;
    for (int k = 0; k < 3; k++) {
        m->launch.fault_block[k] = m->block_index[k];
        m->launch.fault_thread[k] = t->index[k];
    }
    longjmp(m->escape, 1);
}

static void *allocated(void *memory) {
    if (!memory) abort();
    return memory;
}

static void spoil(void *memory, u64 bytes) {
    typedef u64 Pair __attribute__((vector_size(16), aligned(1)));
    u64 k = 0;
    for (; k + 16 <= bytes; k += 16) *(Pair *)((u8 *)memory + k) = (Pair){GARBAGE, GARBAGE};
    for (; k < bytes; k++) ((u8 *)memory)[k] = GARBAGE >> 8 * (k & 1);
}
