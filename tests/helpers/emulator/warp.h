/* The warp-wide operations. Each reads all its sources before it writes a result. */

#define EACH(lane, mask) for (int lane = 0; lane < 32; lane++) if ((mask) >> lane & 1)
#define LANE(lane, k) lanes[lane].r[op->x[k]]

static void warp_barrier(Thread *lanes, u32 mask, const Op *op, int variant) {
    lanes->machine->warp_synced[lanes->id / 32] = ++lanes->machine->clock;
}

enum { UP, DOWN, BUTTERFLY, INDEX };

static void shuffle(Thread *lanes, u32 mask, const Op *op, int mode) {
    u32 offered[32];
    for (int lane = 0; lane < 32; lane++) offered[lane] = mask >> lane & 1 ? LANE(lane, 2) : GARBAGE;
    EACH(lane, mask) {
        int b = LANE(lane, 3) & 31, clamp = LANE(lane, 4) & 31, segment = LANE(lane, 4) >> 8 & 31;
        int first = lane & segment, bound = first | (clamp & ~segment);
        int source = mode == UP ? lane - b : mode == DOWN ? lane + b
                     : mode == BUTTERFLY ? lane ^ b : first | (b & ~segment);
        int valid = mode == UP ? source >= bound : source <= bound;
        LANE(lane, 0) = offered[valid ? source : lane];
        LANE(lane, 1) = valid;
    }
}

enum { ALL, ANY, UNIFORM, BALLOT };

static void vote(Thread *lanes, u32 mask, const Op *op, int mode) {
    u32 ayes = 0;
    EACH(lane, mask) ayes |= (LANE(lane, 1) & 1) << lane;
    u32 results[] = {ayes == mask, ayes != 0, ayes == mask || !ayes, ayes};
    EACH(lane, mask) LANE(lane, 0) = results[mode];
}

static void require_whole_warp(Thread *lanes, u32 mask, const Op *op) {
    if (~mask) fault(lanes, op, "needs 32 lanes, but the warp has %d", __builtin_popcount(mask));
}

enum { TRANSPOSED = 8, GENERIC = 16 }; /* beside the number of matrices */

/* Lane 8m + i points at row i of matrix m. Lane 4g + q gets elements 2q and 2q + 1 of row g. */
static void load_matrices(Thread *lanes, u32 mask, const Op *op, int variant) {
    int count = variant & 7;
    u16 rows[32][8];
    require_whole_warp(lanes, mask, op);
    for (int lane = 0; lane < 8 * count; lane++) {
        u64 address = LANE(lane, count) + LANE(lane, count + 1);
        if (variant & GENERIC) address -= WINDOW_shared;
        memcpy(rows[lane], at_shared(&lanes[lane], op, address, 16, READ), 16);
    }
    for (int lane = 0; lane < 32; lane++)
        for (int m = 0; m < count; m++) {
            u16(*matrix)[8] = rows + 8 * m;
            int g = lane / 4, e = lane % 4 * 2;
            LANE(lane, m) = variant & TRANSPOSED ? matrix[e][g] | (u32)matrix[e + 1][g] << 16
                                                 : matrix[g][e] | (u32)matrix[g][e + 1] << 16;
        }
}

/* m16n8k16. The manual leaves the order and rounding of the sum open; here it is rounded once. */
static void multiply_matrices(Thread *lanes, u32 mask, const Op *op, int is_bf16) {
    enum { D = 0, A = 4, B = 8, C = 10 }; /* where each fragment starts among the operands */
    f64 a[16][16], b[16][8], c[16][8];
    require_whole_warp(lanes, mask, op);
#define ELEMENT(fragment, i) \
    (is_bf16 ? get_bf16(LANE(lane, fragment + i / 2) >> i % 2 * 16) \
             : get_f16(LANE(lane, fragment + i / 2) >> i % 2 * 16))
    for (int lane = 0; lane < 32; lane++) {
        int group = lane / 4, pair = lane % 4 * 2;
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = ELEMENT(A, i);
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            b[pair + i % 2 + i / 2 * 8][group] = ELEMENT(B, i);
            c[group + i / 2 * 8][pair + i % 2] = get_f32(LANE(lane, C + i));
        }
    }
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < 16; k++)
#pragma GCC unroll 8
            for (int column = 0; column < 8; column++) c[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++)
            LANE(lane, D + i) = put_f32(c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
}
