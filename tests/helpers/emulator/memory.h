/* The state spaces: at_SPACE checks an access and returns where its bytes are. */

#define BASE 1024 /* as in decoder.py */

/* A space's window in generic addresses. One used without cvta.to is out of the space's range. */
#define WINDOW(k) (0xf000000080000000ull + ((u64)(k) << 36))
#define WINDOW_global 0
#define WINDOW_shared WINDOW(1)
#define WINDOW_local WINDOW(2)
#define WINDOW_const WINDOW(3)
#define WINDOW_param WINDOW(4)

#define ACCESS Thread *t, const Op *op, u64 address, u32 size, int access

INLINE void check_alignment(Thread *t, const Op *op, u64 address, u32 size, const char *space) {
    if (address & (size - 1))
        fault(t, op, "misaligned %u-byte access at %s address %#llx", size, space, (long long)address);
}

/* The manual truncates an address to the width of its space. */
INLINE u32 offset_in(Thread *t, const Op *op, u32 address, u32 size, u64 bytes, const char *space) {
    s64 offset = (s64)address - BASE;
    if (offset < 0 || offset + size > (s64)bytes)
        fault(t, op, "%u-byte access at offset %d is outside the %d bytes of %s memory", size,
              (int)offset, (int)bytes, space);
    check_alignment(t, op, address, size, space);
    return offset;
}

INLINE int within(Range *range, u64 address, u32 size) {
    return address >= range->start && address < range->end && size <= range->end - address;
}

INLINE Range *check_range(Thread *t, const Op *op, u64 address, u32 size) {
    Machine *m = t->machine;
    for (int k = 0; k < 2; k++)
        if (within(m->recent[k], address, size)) return m->recent[k];
    u64 low = 1, high = m->launch.range_count;
    while (low < high) {
        u64 middle = (low + high) / 2;
        if (m->launch.ranges[middle].start <= address) low = middle + 1;
        else high = middle;
    }
    Range *below = &m->launch.ranges[low - 1];
    if (!within(below, address, size))
        fault(t, op, "%u-byte access at %#llx is outside global memory (offset %lld in the "
              "%lld-byte range below it)", size, (long long)address,
              (long long)(address - below->start), (long long)(below->end - below->start));
    m->recent[1] = m->recent[0];
    return m->recent[0] = below;
}

#define WRITTEN(range, address) (range)->written[(address) / 16 - (range)->start / 16]
#define BYTES(address, size) (((1 << (size)) - 1) << (address) % 16)

OUTLINE void *at_global(ACCESS) {
    Range *range = check_range(t, op, address, size);
    check_alignment(t, op, address, size, "global");
    if (access != READ) {
        if (!range->written) range->written = allocated(calloc((range->end - range->start) / 16 + 2, 2));
        WRITTEN(range, address) |= BYTES(address, size);
    }
    return (void *)address;
}

/* ld.global.nc reads through a cache that need not see the kernel's own stores. */
OUTLINE void *at_unchanging(ACCESS) {
    Range *range = check_range(t, op, address, size);
    check_alignment(t, op, address, size, "global");
    if (range->written && WRITTEN(range, address) & BYTES(address, size))
        fault(t, op, "non-coherent load of %#llx, which this launch has written", (long long)address);
    return (void *)address;
}

OUTLINE void *at_shared(ACCESS) {
    Machine *m = t->machine;
    u32 offset = offset_in(t, op, address, size, m->launch.shared_bytes, "shared");
    if (m->launch.detect_races) touch(t, op, offset, size, access);
    return m->shared + offset;
}

OUTLINE void *at_local(ACCESS) {
    Launch *l = &t->machine->launch;
    return (u8 *)(t->r + l->registers) + offset_in(t, op, address, size, l->local_bytes, "local");
}

OUTLINE void *at_const(ACCESS) {
    Launch *l = &t->machine->launch;
    return l->consts + offset_in(t, op, address, size, l->const_bytes, "const");
}

OUTLINE void *at_param(ACCESS) {
    Launch *l = &t->machine->launch;
    return l->params + offset_in(t, op, address, size, l->param_bytes, "param");
}

OUTLINE void *at_generic(ACCESS) {
#define TRY(space, allowed)                                    \
    if ((allowed) && address - WINDOW_##space <= UINT32_MAX) \
        return at_##space(t, op, address - WINDOW_##space, size, access)
    TRY(shared, 1);
    TRY(local, access != ATOMIC);
    TRY(const, access == READ);
    TRY(param, access == READ);
    return at_global(t, op, address, size, access);
}

INLINE int in_shared(Thread *t, void *p) {
    return (u64)p - (u64)t->machine->shared < t->machine->launch.shared_bytes;
}

OUTLINE void start_copy(Thread *t, const Op *op, u64 to, u64 from, u32 size, u32 read) {
    Machine *m = t->machine;
    if (read > size) fault(t, op, "cp.async reads %u bytes for a copy of %u", read, size);
    if (read) {
        check_range(t, op, from, read);
        check_alignment(t, op, from, size, "global");
    }
    u8 *target = at_shared(t, op, to, size, WRITE);
    if (t->copy_count == t->copy_capacity) {
        t->copy_capacity = 2 * t->copy_capacity + 8;
        t->copies = allocated(realloc(t->copies, t->copy_capacity * sizeof(Copy)));
    }
    Copy *copy = &t->copies[t->copy_count++];
    *copy = (Copy){target - m->shared, size, t->groups, op};
    if (read) memcpy(copy->data, (void *)from, read);
    spoil(target, size);
    mark_written(t, op, copy->offset, size, IN_FLIGHT);
}

/* Completes every committed group but the latest few. */
OUTLINE void land_copies(Thread *t, u32 pending) {
    u32 n = 0;
    for (; n < t->copy_count && t->groups - t->copies[n].group > pending; n++) {
        Copy *copy = &t->copies[n];
        memcpy(t->machine->shared + copy->offset, copy->data, copy->size);
        mark_written(t, copy->op, copy->offset, copy->size, t->id);
    }
    if (n) memmove(t->copies, t->copies + n, (t->copy_count -= n) * sizeof(Copy));
}
