// Uses a model whose outputs have sizes that only a run can tell. test_c_routines.py describes it.

#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "sieve.h"

#define CHECK(condition) \
    ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1)))

enum { KEPT, SAME, AGAIN, STACK, CHOSEN, PICKED, FILLED, OUTPUTS };
enum { MOST = 30000, CALLERS = 4, GUARD = 64 };
static float x[MOST];
static sieve_model *model;

typedef struct {
    int64_t n, turns;
    unsigned char flag;
    int64_t index;
    float count;
    kernweave_tensor in[5], out[OUTPUTS];
    kernweave_error error;
} call;

static void prepare(call *c) {
    c->in[0] = (kernweave_tensor){x, sizeof x, KERNWEAVE_FLOAT32, 1, {c->n}};
    c->in[1] = (kernweave_tensor){&c->turns, 8, KERNWEAVE_INT64, 0, {0}};
    c->in[2] = (kernweave_tensor){&c->flag, 1, KERNWEAVE_BOOL, 0, {0}};
    c->in[3] = (kernweave_tensor){&c->index, 8, KERNWEAVE_INT64, 0, {0}};
    c->in[4] = (kernweave_tensor){&c->count, 4, KERNWEAVE_FLOAT32, 0, {0}};
}

static int run(call *c) {
    prepare(c);
    return sieve_run(model, c->in, c->out, &c->error);
}

static float *data(call *c, int output) { return c->out[output].data; }

// Every third element of x is positive, from the first.
static int64_t kept_of(int64_t n) { return (n + 2) / 3; }

static void check_results(call *c) {
    int64_t kept = kept_of(c->n);
    CHECK(c->out[KEPT].rank == 1 && c->out[KEPT].dtype == KERNWEAVE_FLOAT32);
    CHECK(c->out[KEPT].shape[0] == kept && c->out[AGAIN].shape[0] == kept);
    CHECK(c->out[STACK].shape[0] == c->turns && (!c->turns || c->out[STACK].shape[1] == kept));
    for (int64_t i = 0; i < kept; i++) {
        CHECK(data(c, KEPT)[i] == x[3 * i] && data(c, AGAIN)[i] == x[3 * i]);
        for (int64_t turn = 0; turn < c->turns; turn++)
            CHECK(data(c, STACK)[turn * kept + i] == x[3 * i] + (float)(turn + 1));
    }
    CHECK(data(c, SAME) != x && !memcmp(data(c, SAME), x, (size_t)c->n * 4));
    CHECK(c->out[CHOSEN].shape[0] == (c->flag ? c->n : 2 * c->n));
    for (int64_t i = 0; i < c->out[CHOSEN].shape[0]; i++)
        CHECK(data(c, CHOSEN)[i] == (c->flag ? -x[i] : x[i % c->n]));
    CHECK(*data(c, PICKED) == x[3 * c->index] && c->out[FILLED].shape[0] == (int64_t)c->count);
    for (int64_t i = 0; i < (int64_t)c->count; i++) CHECK(data(c, FILLED)[i] == x[3 * c->index]);
}

static void free_outputs(call *c) {
    for (int n = 0; n < OUTPUTS; n++) free(c->out[n].data);
    memset(c->out, 0, sizeof c->out);
}

static void with_null_data(call c) {
    CHECK(run(&c) == KERNWEAVE_OK);
    check_results(&c);
    CHECK(c.out[KEPT].bytes == 4 * kept_of(c.n) && data(&c, KEPT) != data(&c, AGAIN));
    CHECK(c.turns || !data(&c, STACK));
    free_outputs(&c);
}

// Gives each output exactly the room that it needs, plus `spare` bytes for the one that is `odd`.
static void with_buffers(call c, int odd, int64_t spare) {
    CHECK(run(&c) == KERNWEAVE_OK);
    call wanted = c;
    for (int n = 0; n < OUTPUTS; n++) {
        int64_t room = c.out[n].bytes + (n == odd ? spare : 0);
        void *buffer = memset(malloc((size_t)room + GUARD), 0x55, (size_t)room + GUARD);
        c.out[n] = (kernweave_tensor){buffer, room, 0, 0, {0}};
    }
    call given = c;
    CHECK(run(&c) == (spare < 0 ? KERNWEAVE_BAD_BUFFER : KERNWEAVE_OK));
    if (spare < 0) CHECK(strstr(c.error.message, sieve_output(odd)->name));
    else check_results(&c);
    CHECK(!memcmp(c.out[odd].shape, wanted.out[odd].shape, (size_t)c.out[odd].rank * 8));
    for (int n = 0; n < OUTPUTS; n++) {
        CHECK(c.out[n].data == given.out[n].data && c.out[n].bytes == given.out[n].bytes);
        for (int i = 0; i < GUARD; i++) CHECK(((char *)c.out[n].data)[c.out[n].bytes + i] == 0x55);
    }
    free_outputs(&c);
    free_outputs(&wanted);
}

static void refused(call c, int status, const char *words) {
    int found = run(&c);
    if (found != status || !strstr(c.error.message, words))
        printf("%d: %s\n", found, c.error.message), exit(1);
    CHECK(sieve_run(model, c.in, c.out, NULL) == status);
    for (int n = 0; n < OUTPUTS; n++) CHECK(!c.out[n].data);
}

static void *caller(void *number) {
    for (long i = 0; i < 40; i++) {
        long n = 1 + (i * 3571 + (long)number * 977) % (i % 4 ? 90 : MOST);
        with_null_data((call){.n = n, .turns = i % 5, .flag = i & 1, .count = (float)i});
    }
    return NULL;
}

static void every_kind_of_call(void) {
    kernweave_error error;
    CHECK(sieve_open(&model, "sieve.weights", 2, &error) == KERNWEAVE_OK);
    // The first call outgrows its workspace, and so takes blocks from malloc.
    call large = {.n = MOST, .turns = 7, .index = 9, .count = 5000};
    call small = {.n = 10, .turns = 3, .flag = 1, .index = 3, .count = 2};
    with_null_data(large);
    with_null_data((call){.n = 1});
    const int64_t spares[] = {-4, 0, 400};
    for (int n = 0; n < 3 * OUTPUTS; n++) {
        with_buffers(small, n / 3, spares[n % 3]);
        with_buffers(large, n / 3, spares[n % 3]);
    }

    refused((call){.n = 9, .index = 3}, KERNWEAVE_BAD_INDEX,
            "'pick': index 3 is out of range for an axis of size 3");
    refused((call){.n = MOST, .turns = 3, .count = -2}, KERNWEAVE_BAD_SIZES, "a size cannot be negative");
    refused((call){.n = MOST, .turns = 3, .count = 1e13f}, KERNWEAVE_NO_MEMORY, "memory");
    refused((call){.n = MOST + 1}, KERNWEAVE_BAD_BUFFER, "input 'x' needs 120004 bytes");
    call overlapping = small;
    overlapping.out[KEPT] = (kernweave_tensor){x + 9, 400, 0, 0, {0}};
    CHECK(run(&overlapping) == KERNWEAVE_BAD_BUFFER && strstr(overlapping.error.message, "share"));
    with_null_data(large);

    pthread_t threads[CALLERS];
    for (long n = 0; n < CALLERS; n++) CHECK(!pthread_create(&threads[n], NULL, caller, (void *)n));
    for (long n = 0; n < CALLERS; n++) pthread_join(threads[n], NULL);
    sieve_close(model);
}

static size_t allocated(void) {
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

int main(void) {
    mallopt(M_ARENA_MAX, 1);
    for (int i = 0; i < MOST; i++) x[i] = (float)(i % 3 ? -i : i + 1);

    call c = {.n = 10};
    prepare(&c);
    CHECK(sieve_output_shapes(c.in, c.out, &c.error) == KERNWEAVE_OK);
    CHECK(c.out[KEPT].shape[0] == -1 && c.out[KEPT].bytes == -1 && c.out[STACK].rank == 2);
    CHECK(c.out[SAME].shape[0] == 10 && c.out[SAME].bytes == 40 && c.out[PICKED].bytes == 4);

    every_kind_of_call();
    size_t before = allocated(); // The C library keeps a little for its threads and its caches.
    every_kind_of_call();
    CHECK(allocated() < before + 8192);
    return 0;
}
