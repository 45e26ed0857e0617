/* Finds accesses to shared memory that conflict, with no barrier to order them.

A stamp holds the clock in its top 32 bits, the operation in the next 20 and the toucher in the low
12. Readers that are not ordered among themselves merge into SOME_LANES of a warp or SOME_WARPS. */

enum { SOME_LANES = 1024, SOME_WARPS = 2048, IN_FLIGHT = 2049, TOUCHER = 4095 };

INLINE Stamp stamp(Thread *t, const Op *op, u32 toucher) {
    return t->machine->clock << 32 | (u32)(op - t->machine->launch.code) << 12 | toucher;
}

INLINE int in_warp(Thread *t, Stamp s) {
    return (s & TOUCHER) < SOME_WARPS && (s & 1023) / 32 == t->id / 32;
}

/* Whether the stamped access is certain to come before whatever this thread does next. */
INLINE int ordered(Thread *t, Stamp s) {
    Machine *m = t->machine;
    if ((s & TOUCHER) == IN_FLIGHT) return s >> 32 < m->block_start;
    if (s >> 32 < m->block_synced || (s & TOUCHER) == t->id) return 1;
    return in_warp(t, s) && s >> 32 < m->warp_synced[t->id / 32];
}

OUTLINE void report_race(Thread *t, const Op *op, u32 offset, int access, int other, Stamp s) {
    static const char *const done[] = {"read", "written", "updated atomically"};
    char who[32] = "other threads";
    t->machine->launch.other_at = (u32)s >> 12;
    if ((s & TOUCHER) == IN_FLIGHT)
        fault(t, op, "shared byte %u is %s while a cp.async to it is in flight", offset, done[access]);
    if ((s & TOUCHER) < SOME_LANES) snprintf(who, sizeof who, "thread %d", (int)(s & TOUCHER));
    fault(t, op, "race: shared byte %u is %s here and %s by %s, with no barrier between", offset,
          done[access], done[other], who);
}

INLINE void check_against(Thread *t, const Op *op, u32 offset, u32 size, int access, int other) {
    const Stamp *stamps = t->machine->stamps[other] + offset;
    for (u32 k = 0; k < size; k++)
        if ((!k || stamps[k] != stamps[k - 1]) && !ordered(t, stamps[k]))
            report_race(t, op, offset + k, access, other, stamps[k]);
}

static void mark_written(Thread *t, const Op *op, u32 offset, u32 size, u32 toucher) {
    Stamp s = stamp(t, op, toucher), *stamps = t->machine->stamps[WRITE] + offset;
    for (u32 k = 0; k < size; k++) stamps[k] = s;
}

static void touch(Thread *t, const Op *op, u32 offset, u32 size, int access) {
    Machine *m = t->machine;
    check_against(t, op, offset, size, access, WRITE);
    if (access != READ) check_against(t, op, offset, size, access, READ);
    if (access == ATOMIC) m->shared_atomics = 1;
    else if (m->shared_atomics) check_against(t, op, offset, size, access, ATOMIC);
    if (access == WRITE) return mark_written(t, op, offset, size, t->id);
    Stamp *stamps = m->stamps[access] + offset, old = ~0ull, new = 0;
    for (u32 k = 0; k < size; k++) {
        if (stamps[k] != old) {
            old = stamps[k];
            /* The merged stamp keeps the other thread's operation, for the report. */
            u32 several = in_warp(t, old) ? SOME_LANES | t->id : SOME_WARPS;
            new = ordered(t, old) ? stamp(t, op, t->id) : m->clock << 32 | ((u32)old & ~TOUCHER) | several;
        }
        stamps[k] = new;
    }
}
