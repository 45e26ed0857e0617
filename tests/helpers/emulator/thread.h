/* Runs one thread until it waits, ends or has had its turn. The cases come from instructions.py. */

#define TURN (1 << 16) /* instructions, after which a spinning thread lets the others run */

#define HERE t, op
#define X(k) op->x[k]
#define R(k) r[X(k)]
#define ADDRESS(k) (R(k) + R(k + 1))
#define JUMP(target) { to = code + (target); goto jump; }
#define WAIT(why, how) t->state = why, t->variant = how, t->op = op, m->steps += op - from + 1; return
#define GATHER(lanes, what, how) t->mask = lanes, t->collective = what; WAIT(AT_COLLECTIVE, how)
#define LOAD(space, T, n)                                     \
    T *p = at_##space(HERE, ADDRESS(n), n * sizeof(T), READ); \
    for (int k = 0; k < n; k++) R(k) = p[k]
#define STORE(space, T, n)                                     \
    T *p = at_##space(HERE, ADDRESS(0), n * sizeof(T), WRITE); \
    for (int k = 0; k < n; k++) p[k] = R(2 + k)
#define UPDATE(space, T, bits, result)                                     \
    u##bits *p = at_##space(HERE, ADDRESS(1), bits / 8, ATOMIC), old = *p; \
    T a = get_##T(old), b = get_##T(R(3));                                 \
    *p = put_##T(result);                                                  \
    R(0) = old

INLINE u64 carry(Thread *t, u128 sum, int bits) {
    t->carry = sum >> bits & 1;
    return sum;
}

OUTLINE void run_thread(Thread *t) {
    Machine *m = t->machine;
    const Op *code = m->launch.code, *op = t->op, *from = op, *to;
    u64 *r = t->r, turn_ends = MIN(m->steps + TURN, m->launch.step_limit);
    for (;;) {
        switch (op->code) {
#include "cases.inc"
        default: __builtin_unreachable();
        }
        op++;
        continue;
    jump:
        if ((m->steps += op - from + 1) > turn_ends) {
            if (m->steps > m->launch.step_limit)
                fault(HERE, "runaway loop: the block has run %lld instructions", (long long)m->steps);
            t->op = to;
            return;
        }
        op = from = to;
    }
}
