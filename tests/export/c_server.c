// Uses two exported models as a server would. Both take int64 ids [n] and give float32 [n, 40].

#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "first.h"
#include "second.h"

#define CHECK(condition) \
    ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1)))

enum { IDS = 300, COLUMNS = 40, CALLERS = 8 };
static int64_t ids[IDS];
static float expected[IDS][COLUMNS];
static first_model *shared;

static kernweave_tensor input_of(int64_t count) {
    return (kernweave_tensor){ids, sizeof ids, KERNWEAVE_INT64, 1, {count}};
}

static int is_right(int64_t count) {
    float found[IDS][COLUMNS];
    kernweave_tensor in = input_of(count), out = {found, sizeof found, 0, 0, {0}};
    return first_run(shared, &in, &out, NULL) == KERNWEAVE_OK && out.shape[0] == count &&
           !memcmp(found, expected, (size_t)count * sizeof found[0]);
}

static void *caller(void *number) {
    for (long call = 0; call < 300; call++) CHECK(is_right((call * 37 + (long)number) % IDS));
    return NULL;
}

static int entries(const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static int mappings(void) {
    int count = 0;
    FILE *file = fopen("/proc/self/maps", "r");
    for (int letter; (letter = fgetc(file)) != EOF;) count += letter == '\n';
    fclose(file);
    return count;
}

static void refused(int status, kernweave_tensor in, kernweave_tensor out, const char *text) {
    kernweave_error error;
    int found = first_run(shared, &in, &out, &error);
    if (found != status || !strstr(error.message, text))
        printf("wanted %s, but status %d: %s\n", text, found, found ? error.message : ""), exit(1);
}

static void mistakes(void) {
    static float room[IDS][COLUMNS];
    const kernweave_tensor in = input_of(IDS), out = {room, sizeof room, 0, 0, {0}};
    kernweave_tensor bad;
    CHECK(first_run(NULL, &in, &bad, NULL) == KERNWEAVE_BAD_ARGUMENT);
    CHECK(first_run(shared, NULL, &bad, NULL) == KERNWEAVE_BAD_ARGUMENT);
    bad = in, bad.dtype = KERNWEAVE_INT32, refused(KERNWEAVE_BAD_INPUT, bad, out, "must be int64");
    bad = in, bad.rank = 1000, refused(KERNWEAVE_BAD_INPUT, bad, out, "must have shape");
    refused(KERNWEAVE_BAD_INPUT, input_of(-1), out, "must have shape");
    refused(KERNWEAVE_NO_MEMORY, input_of(INT64_MAX), out, "not enough memory");
    refused(KERNWEAVE_NO_MEMORY, input_of((int64_t)1 << 61), out, "not enough memory");
    refused(KERNWEAVE_BAD_BUFFER, input_of(IDS + 1), out, "input 'x0' needs 2408 bytes");
    bad = out, bad.bytes--, refused(KERNWEAVE_BAD_BUFFER, in, bad, "needs 48000 bytes");
    bad = out, bad.data = NULL, refused(KERNWEAVE_BAD_BUFFER, in, bad, "has no data");
    bad = out, bad.data = (char *)room + 1, refused(KERNWEAVE_BAD_BUFFER, in, bad, "aligned");
    bad = in, bad.data = room[9], refused(KERNWEAVE_BAD_BUFFER, bad, out, "share memory");
}

int main(void) {
    for (int n = 0; n < IDS; n++) ids[n] = n * 7 % 50;
    second_model *other;
    CHECK(second_open(&other, "first.weights", 2, NULL) == KERNWEAVE_BAD_WEIGHTS && !other);
    CHECK(second_open(&other, "second.weights", -1, NULL) == KERNWEAVE_BAD_ARGUMENT);
    CHECK(!first_open(&shared, "first.weights", 3, NULL) && first_threads(shared) == 3);
    CHECK(!strcmp(first_input(0)->name, "x0") && !first_input(1) && !first_output(-1));
    kernweave_tensor in = input_of(IDS), out = {expected, 0, 0, 0, {0}};
    CHECK(!first_output_shapes(&in, &out, NULL) && out.bytes == sizeof expected);
    CHECK(!first_run(shared, &in, &out, NULL));
    fwrite(expected, sizeof expected, 1, stderr);
    mistakes();

    pthread_t callers[CALLERS];
    for (long n = 0; n < CALLERS; n++) pthread_create(&callers[n], NULL, caller, (void *)n);
    for (int n = 0; n < 10; n++) { // while the others are in the middle of their runs
        int status;
        if (!fork()) {
            alarm(30);
            int right = is_right(IDS) && is_right(5);
            first_close(shared);
            _exit(!right);
        }
        CHECK(wait(&status) > 0 && status == 0);
    }
    for (int n = 0; n < CALLERS; n++) pthread_join(callers[n], NULL);

    int before = mappings(), files = entries("/proc/self/fd");
    for (int n = 0; n < 200; n++) {
        static float found[IDS][COLUMNS];
        out.data = found;
        CHECK(!second_open(&other, "second.weights", 2, NULL) && !second_run(other, &in, &out, NULL));
        CHECK(memcmp(found, expected, sizeof found));
        second_close(other);
    }
    CHECK(mappings() < before + 10 && entries("/proc/self/fd") == files && is_right(IDS));
    first_close(shared);
    first_close(NULL);
    // A joined thread stays listed for a moment.
    for (int n = 0; n < 500 && entries("/proc/self/task") > 3; n++) usleep(10000);
    CHECK(entries("/proc/self/task") == 3); // this thread, "." and ".."
    return 0;
}
