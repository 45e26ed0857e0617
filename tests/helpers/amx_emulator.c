/* Runs AMX's machine code on a processor that lacks it, by handling the illegal instructions.

   It is written from Intel's manual, and shares nothing with the compiler's stand-in. It ends the
   program where the hardware would fault. It also answers the request for permission, which it
   refuses if REFUSE_AMX is set. Link it with -Wl,--wrap=syscall,--wrap=sigfillset. */
#include <math.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };

typedef struct {
    int rows, bytes;
    uint8_t data[16][64];
} Tile;

static _Thread_local Tile tiles[8];
static _Thread_local int is_configured;
static atomic_int is_granted, requests, unreleased, float_products, byte_products;

static void require(int condition, const char *rule) {
    if (!condition) {
        fprintf(stderr, "AMX fault: %s\n", rule);
        _Exit(99);
    }
}

static void configure(const uint8_t *given) {
    uint8_t allowed[64] = {1};
    memcpy(allowed + 16, given + 16, 16);
    memcpy(allowed + 48, given + 48, 8);
    require(!memcmp(allowed, given, 64), "the palette must be 1, and the reserved bytes 0");
    for (int n = 0; n < 8; n++) {
        tiles[n] = (Tile){.rows = given[48 + n], .bytes = given[16 + 2 * n] | given[17 + 2 * n] << 8};
        require(tiles[n].rows <= 16 && tiles[n].bytes <= 64, "a tile is too large");
    }
    unreleased += !is_configured;
    is_configured = 1;
}

static void release(void) {
    unreleased -= is_configured;
    is_configured = 0;
}

static Tile *tile(int number) {
    require(is_granted, "the process has no permission");
    require(is_configured && number < 8 && tiles[number].rows, "the tile is not configured");
    return &tiles[number];
}

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

static float bfloat16(const uint8_t *row, int index) {
    uint32_t bits = (uint32_t)row[2 * index] << 16 | (uint32_t)row[2 * index + 1] << 24;
    float x;
    memcpy(&x, &bits, 4);
    return flushed(x);
}

static void multiply(Tile *c, const Tile *a, const Tile *b, int of_floats) {
    require(c != a && c != b && a != b, "the three tiles must differ");
    require(c->rows == a->rows && c->bytes == b->bytes && a->bytes == 4 * b->rows, "bad shapes");
    for (int m = 0; m < c->rows; m++)
        for (int n = 0; n < c->bytes / 4; n++) {
            union { float real; uint32_t whole; } sum;
            float halves[2] = {0, 0};
            memcpy(&sum, &c->data[m][4 * n], 4);
            for (int k = 0; k < b->rows; k++)
                for (int i = 0; i < (of_floats ? 2 : 4); i++)
                    if (of_floats) {
                        float x = bfloat16(a->data[m], 2 * k + i), y = bfloat16(b->data[k], 2 * n + i);
                        halves[i] = flushed(fmaf(x, y, halves[i]));
                    } else
                        sum.whole += a->data[m][4 * k + i] * (int8_t)b->data[k][4 * n + i];
            if (of_floats)
                sum.real = flushed(flushed(sum.real) + flushed(halves[0] + halves[1]));
            memcpy(&c->data[m][4 * n], &sum, 4);
        }
    ++*(of_floats ? &float_products : &byte_products);
}

static void emulate(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    /* The places of rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8 to r15 and rip in Linux's record. */
    static const int place[17] = {13, 14, 12, 11, 15, 10, 9, 8, 0, 1, 2, 3, 4, 5, 6, 7, 16};
    int64_t *saved = (int64_t *)&((ucontext_t *)context)->uc_mcontext;
    const uint8_t *code = (const uint8_t *)saved[place[16]], *next = code + 5;
    require(code[0] == 0xC4 && (code[1] & 31) == 2 && !(code[2] & 0x84), "not an instruction of AMX");
    int prefix = code[2] & 3, third = ~code[2] >> 3 & 15, opcode = code[3];
    int mode = code[4] >> 6, first = code[4] >> 3 & 7, base = code[4] & 7;
    int64_t address = 0, stride = 0;
    if (mode != 3) {
        int is_relative = mode == 0 && base == 5;
        if (base == 4) {
            int index = (*next >> 3 & 7) | (code[1] & 0x40 ? 0 : 8);
            stride = index == 4 ? 0 : saved[place[index]] << (*next >> 6);
            base = *next++ & 7;
        }
        int has_base = mode != 0 || base != 5;
        int32_t offset = mode == 1 ? (int8_t)*next++ : 0;
        if (mode == 2 || !has_base)
            memcpy(&offset, next, 4), next += 4;
        address = offset + (is_relative ? (int64_t)next : 0);
        address += has_base ? saved[place[base | (code[1] & 0x20 ? 0 : 8)]] : 0;
    }
    if (opcode == 0x49 && prefix == NO_PREFIX && mode != 3)
        configure((const uint8_t *)(address + stride));
    else if (opcode == 0x49 && prefix == NO_PREFIX && code[4] == 0xC0)
        release();
    else if (opcode == 0x49 && prefix == PREFIX_F2)
        memset(tile(first)->data, 0, sizeof tiles->data);
    else if (opcode == 0x4B && prefix != NO_PREFIX)
        for (int row = 0; row < tile(first)->rows; row++) {
            uint8_t *held = tiles[first].data[row], *memory = (uint8_t *)(address + row * stride);
            int stores = prefix == PREFIX_F3;
            memcpy(stores ? memory : held, stores ? held : memory, tiles[first].bytes);
        }
    else if ((opcode == 0x5C && prefix == PREFIX_F3) || (opcode == 0x5E && prefix == PREFIX_66))
        multiply(tile(first), tile(base), tile(third), opcode == 0x5C);
    else
        require(0, "an unknown instruction");
    saved[place[16]] = (int64_t)next;
}

long __real_syscall(long number, ...);

long __wrap_syscall(long number, ...) {
    long x[6];
    va_list given;
    va_start(given, number);
    for (int n = 0; n < 6; n++)
        x[n] = va_arg(given, long);
    va_end(given);
    if (number != 158)
        return __real_syscall(number, x[0], x[1], x[2], x[3], x[4], x[5]);
    require(x[0] == 0x1023 && x[1] == 18, "not a request for the tiles' data");
    requests++;
    return (is_granted = !getenv("REFUSE_AMX")) ? 0 : -1;
}

int __real_sigfillset(sigset_t *set);

/* A model's workers block every signal, but they need this one here. */
int __wrap_sigfillset(sigset_t *set) { return __real_sigfillset(set) || sigdelset(set, SIGILL); }

__attribute__((constructor)) static void start(void) {
    struct sigaction action = {.sa_sigaction = emulate, .sa_flags = SA_SIGINFO};
    sigaction(SIGILL, &action, NULL);
}

/* Leaves the counts in a file, for the test to check. */
__attribute__((destructor)) static void finish(void) {
    FILE *file = fopen("amx_counts", "w");
    fprintf(file, "%d %d %d %d\n", requests, unreleased, float_products, byte_products);
    fclose(file);
}
