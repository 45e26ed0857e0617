/* Schedules a launch: one block at a time, and within it one thread at a time. */
#include "numbers.h"
#include "state.h"
#include "races.h"
#include "memory.h"
#include "warp.h"
#include "thread.h"

static u64 next_random(Machine *m) {
    m->random = m->random * 6364136223846793005ull + 1442695040888963407ull;
    return m->random >> 32;
}

/* An order of 0 .. count - 1: forward for seed 0, reverse for seed 1, otherwise shuffled. */
static void choose_order(Machine *m, u8 *order, int count) {
    for (int k = 0; k < count; k++) {
        order[k] = m->launch.seed == 1 ? count - 1 - k : k;
        if (m->launch.seed > 1) {
            int other = next_random(m) * (k + 1) >> 32;
            order[k] = order[other];
            order[other] = k;
        }
    }
}

/* Threads take a register file only while under way, so those that never wait all share one. */
static void start_thread(Machine *m, Thread *t) {
    Launch *l = &m->launch;
    u64 bytes = 8 * l->registers + l->local_bytes;
    if (m->idle_count) {
        t->r = m->idle[--m->idle_count];
    } else {
        u64 *file = allocated(malloc(8 * l->constant_count + bytes));
        t->r = (u64 *)memcpy(file, l->constants, 8 * l->constant_count) + l->constant_count;
    }
    spoil(t->r, bytes);
    for (int k = 0; k < 3; k++) { /* SPECIAL, in decoder.py */
        t->r[k] = t->index[k];
        t->r[3 + k] = l->block[k];
        t->r[6 + k] = m->block_index[k];
        t->r[9 + k] = l->grid[k];
    }
    t->r[12] = t->id % 32;
}

/* Carries out each warp-wide operation that all its lanes have reached; says whether any was. */
static int meet(Thread *lanes, u32 present) {
    int met = 0;
    EACH(lane, present) {
        Thread *t = &lanes[lane];
        if (t->state != AT_COLLECTIVE) continue;
        if (!(t->mask >> lane & 1)) fault(t, t->op, "lane %d is not in its own mask %#x", lane, t->mask);
        u32 mask = t->mask & present, arrived = 0;
        EACH(k, mask) {
            if (lanes[k].state != AT_COLLECTIVE || lanes[k].op != t->op || lanes[k].mask != t->mask) break;
            arrived |= 1u << k;
        }
        if (arrived != mask) continue;
        t->collective(lanes, mask, t->op, t->variant);
        EACH(k, mask) lanes[k].state = READY, lanes[k].op++;
        met = 1;
    }
    return met;
}

/* Gives a warp a turn; says whether it can go on without the other warps. */
static int run_warp(Machine *m, int warp) {
    Thread *lanes = m->threads + 32 * warp;
    int count = MIN(32, m->thread_count - 32 * warp), take_turns = m->launch.seed > 1 && m->launch.seed & 1;
    for (;;) {
        u8 order[32];
        int states = 0;
        choose_order(m, order, count);
        for (int k = 0; k < count; k++) {
            Thread *t = &lanes[order[k]];
            if (t->state == READY) {
                if (!t->r) start_thread(m, t);
                run_thread(t);
                if (t->state == EXITED) m->idle[m->idle_count++] = t->r, t->r = NULL;
            }
            states |= 1 << t->state;
        }
        int met = states & 1 << AT_COLLECTIVE && meet(lanes, ~0u >> (32 - count));
        if (states & 1 << READY) return 1;
        if (!met || take_turns) return met;
    }
}

static void report_absent(Thread *t, Thread *absent, const char *what) {
    t->machine->launch.other_at = absent->op - t->machine->launch.code;
    fault(t, t->op, "deadlock: thread %u does not reach this %s: it %s", absent->id, what,
          absent->state == EXITED ? "has exited" : "waits at another");
}

/* With no thread able to run, opens the barrier that all must be at; false if all have exited. */
static int open_barrier(Machine *m) {
    Thread *waiting = NULL, *end = m->threads + m->thread_count;
    for (Thread *t = m->threads; t < end; t++) {
        if (t->state == AT_BARRIER && !waiting) waiting = t;
        if (t->state != AT_COLLECTIVE) continue;
        EACH(lane, t->mask) {
            Thread *other = t - t->id % 32 + lane;
            if (other < end && (other->op != t->op || other->mask != t->mask))
                report_absent(t, other, "warp-wide instruction");
        }
    }
    if (!waiting) return 0;
    u32 name = waiting->r[waiting->op->x[0]];
    if (name > 15) fault(waiting, waiting->op, "there is no barrier %u", name);
    for (Thread *t = m->threads; t < end; t++) {
        int aligned = t->variant || waiting->variant;
        if (t->state != AT_BARRIER || (aligned && t->op != waiting->op) || (u32)t->r[t->op->x[0]] != name)
            report_absent(waiting, t, "barrier");
    }
    for (Thread *t = m->threads; t < end; t++) t->state = READY, t->op++;
    m->block_synced = ++m->clock;
    return 1;
}

static void run_block(Machine *m) {
    int warps = (m->thread_count + 31) / 32;
    spoil(m->shared, m->launch.shared_bytes);
    m->block_start = m->block_synced = ++m->clock;
    m->steps = 0;
    for (Thread *t = m->threads; t < m->threads + m->thread_count; t++) {
        t->state = READY;
        t->op = m->launch.code;
        t->copy_count = t->groups = 0;
    }
    for (int going = 1; going || open_barrier(m);) {
        u8 order[32];
        choose_order(m, order, warps);
        going = 0;
        for (int k = 0; k < warps; k++) going |= run_warp(m, order[k]);
    }
}

static u64 gcd(u64 a, u64 b) { return b ? gcd(b, a % b) : a; }

/* A stride with no factor in common with the number of blocks visits each of them once. */
static void run_grid(Machine *m) {
    u64 *grid = m->launch.grid, count = grid[0] * grid[1] * grid[2], block = 0, stride = 1;
    if (m->launch.seed == 1) block = stride = count - 1;
    if (m->launch.seed > 1) {
        block = next_random(m) % count;
        for (stride = next_random(m) % count; gcd(stride, count) != 1;) stride++;
    }
    for (u64 k = 0; k < count; k++, block = (block + stride) % count) {
        m->block_index[0] = block % grid[0];
        m->block_index[1] = block / grid[0] % grid[1];
        m->block_index[2] = block / grid[0] / grid[1];
        run_block(m);
    }
}

int launch(Launch *l) {
    Machine *m = allocated(calloc(1, sizeof *m));
    m->launch = *l;
    m->launch.fault_at = m->launch.other_at = -1;
    m->recent[0] = m->recent[1] = l->ranges;
    m->random = l->seed * 0x9e3779b97f4a7c15ull;
    m->thread_count = l->block[0] * l->block[1] * l->block[2];
    m->shared = allocated(malloc(l->shared_bytes + 1));
    for (int k = 0; k < 3; k++) m->stamps[k] = allocated(calloc(l->shared_bytes + 1, sizeof(Stamp)));
    for (u32 id = 0; id < m->thread_count; id++) {
        u32 x = l->block[0], y = l->block[1];
        m->threads[id] = (Thread){.id = id, .index = {id % x, id / x % y, id / x / y}, .machine = m};
    }

    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV); /* the process may have been set to flush subnormals */
    if (!setjmp(m->escape)) run_grid(m);
    fesetenv(&callers);

    *l = m->launch;
    for (Thread *t = m->threads; t < m->threads + m->thread_count; t++) {
        if (t->r) m->idle[m->idle_count++] = t->r;
        free(t->copies);
    }
    while (m->idle_count) free(m->idle[--m->idle_count] - l->constant_count);
    for (int k = 0; k < 3; k++) free(m->stamps[k]);
    for (u64 k = 0; k < l->range_count; k++) free(l->ranges[k].written);
    free(m->shared);
    free(m);
    return l->fault_at >= 0;
}
