// Checks that an exported model gives back the workspaces that it no longer needs.
// The model takes float32 [n] and gives float32 [n], by way of an intermediate of [n, n].

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net.h"

#define CHECK(condition) \
    ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1)))

enum { LARGE = 4096, CALLERS = 4, SLACK = 8 << 20 };
static float ones[LARGE];
static net_model *model;

static void *call(void *size) {
    float found[LARGE];
    kernweave_tensor in = {ones, sizeof ones, KERNWEAVE_FLOAT32, 1, {(long)size}};
    kernweave_tensor out = {found, sizeof found, 0, 0, {0}};
    CHECK(!net_run(model, &in, &out, NULL) && found[0] > 0.999f && found[0] < 1.001f);
    return NULL;
}

static long resident(void) {
    long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%*d %ld", &pages) == 1);
    fclose(file);
    return pages * sysconf(_SC_PAGESIZE);
}

static int comes_down_to(long most, long size_meanwhile) {
    for (int turn = 0; turn < 1000 && resident() > most; turn++) {
        if (size_meanwhile) call((void *)size_meanwhile);
        usleep(20000);
    }
    return resident() <= most;
}

int main(void) {
    for (int n = 0; n < LARGE; n++) ones[n] = 1;
    CHECK(!net_open(&model, "net.weights", 1, NULL));
    const long most = resident() + SLACK;
    pthread_t callers[CALLERS];
    for (int n = 0; n < CALLERS; n++) pthread_create(&callers[n], NULL, call, (void *)LARGE);
    for (int n = 0; n < CALLERS; n++) pthread_join(callers[n], NULL);
    CHECK(resident() > most);
    if (!fork()) {
        call((void *)LARGE);
        CHECK(resident() > most && comes_down_to(most, 16));
        net_close(model);
        _exit(0);
    }
    int status;
    CHECK(comes_down_to(most, 0) && wait(&status) > 0 && status == 0);
    call((void *)LARGE);
    net_close(model);
    CHECK(resident() <= most);
    return 0;
}
