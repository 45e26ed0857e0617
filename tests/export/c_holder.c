// Keeps an exported model open, and prints its result once for each line of input.
// The model takes int64 ids [n] and gives float32 [n, 40].

#include <stdio.h>

#include "net.h"

int main(int count, char **arguments) {
    kernweave_error error;
    net_model *model;
    if (count != 2 || net_open(&model, arguments[1], 1, &error)) return puts(error.message), 1;
    do {
        int64_t id = 3;
        float result[40];
        kernweave_tensor in = {&id, sizeof id, KERNWEAVE_INT64, 1, {1}};
        kernweave_tensor out = {result, sizeof result, 0, 0, {0}};
        if (net_run(model, &in, &out, &error)) return puts(error.message), 1;
        for (int column = 0; column < 40; column++) printf("%.9g ", result[column]);
        puts(""), fflush(stdout);
    } while (getchar() != EOF);
    net_close(model);
    return 0;
}
