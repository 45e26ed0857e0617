// Runs any model that `kernweave export --format c` wrote, on inputs from .npy files.
//
//   kernweave export model.onnx --format c -o net.o
//   cc -O2 -DMODEL=net -include net.h run_model.c net.o -lm -lpthread -o run_net
//   ./run_net                                          lists the inputs and outputs
//   ./run_net net.weights THREADS FOLDER INPUT.npy...  writes FOLDER/output0.npy and so on
//
// Inputs go in the model's order, and 0 threads means all. An input that the model updates is
// written to FOLDER/inputN.npy.

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// A program for one model would simply write net_run; this one takes the prefix from -DMODEL.
#define JOIN_TOKENS(prefix, name) prefix##_##name
#define JOIN(prefix, name) JOIN_TOKENS(prefix, name)
#define API(name) JOIN(MODEL, name)

static const char NPY_MAGIC[] = "\x93NUMPY\x01"; // with its final zero: version 1.0
enum { NPY_PREAMBLE = 10, NPY_ALIGNMENT = 64, TEXT_BYTES = 4096 };

static void die(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(1);
}

static void *allocate(int64_t bytes) {
    void *memory = malloc(bytes > 0 ? (size_t)bytes : 1);
    if (!memory) die("malloc", strerror(errno));
    return memory;
}

// How a .npy file names a port's type. One that NumPy lacks, such as bfloat16, is plain bytes.
static void npy_type(const kernweave_port *port, char *text, size_t room) {
    char kind = 'V';
    switch (port->dtype) {
    case KERNWEAVE_FLOAT16: case KERNWEAVE_FLOAT32: case KERNWEAVE_FLOAT64:
    case KERNWEAVE_INT8: case KERNWEAVE_INT16: case KERNWEAVE_INT32: case KERNWEAVE_INT64:
    case KERNWEAVE_UINT8: case KERNWEAVE_UINT16: case KERNWEAVE_UINT32: case KERNWEAVE_UINT64:
    case KERNWEAVE_BOOL: case KERNWEAVE_COMPLEX64:
        kind = port->dtype_name[0];
    }
    snprintf(text, room, "%c%d'", kind, (int)port->element_bytes);
}

static const char *after(const char *header, const char *key, const char *path) {
    const char *found = strstr(header, key);
    if (!found) die(path, "not a .npy file in C order");
    return found + strlen(key);
}

// The model checks the shape, and that the data is long enough for it.
static kernweave_tensor read_npy(const char *path, const kernweave_port *port) {
    kernweave_tensor tensor = {NULL, 0, port->dtype, 0, {0}};
    unsigned char preamble[NPY_PREAMBLE];
    char header[TEXT_BYTES] = "", type[16];
    FILE *file = fopen(path, "rb");
    if (!file) die(path, strerror(errno));
    if (!fread(preamble, sizeof preamble, 1, file) || memcmp(preamble, NPY_MAGIC, sizeof NPY_MAGIC))
        die(path, "not a .npy file of version 1.0");
    size_t length = preamble[8] + 256u * preamble[9];
    if (length >= sizeof header || !fread(header, length, 1, file)) die(path, "damaged header");

    after(header, "'fortran_order': False", path);
    const char *given = after(header, "'descr': '", path);
    npy_type(port, type, sizeof type);
    if ((*given != '<' && *given != '|') || strncmp(given + 1, type, strlen(type))) {
        fprintf(stderr, "%s: input '%s' must be %s\n", path, port->name, port->dtype_name);
        exit(1);
    }
    for (const char *next = after(header, "'shape': (", path); *next != ')';) {
        char *end;
        if (tensor.rank == KERNWEAVE_MAX_RANK) die(path, "too many axes");
        tensor.shape[tensor.rank++] = strtoll(next, &end, 10);
        if (end == next) die(path, "damaged header");
        next = end + strspn(end, ", ");
    }

    long start = ftell(file);
    if (fseek(file, 0, SEEK_END)) die(path, strerror(errno));
    tensor.bytes = ftell(file) - start;
    tensor.data = allocate(tensor.bytes);
    fseek(file, start, SEEK_SET);
    if (fread(tensor.data, 1, (size_t)tensor.bytes, file) != (size_t)tensor.bytes)
        die(path, "cannot read it");
    fclose(file);
    return tensor;
}

// Files are named by number, since a name from a model should not become a path.
static void write_npy(const char *folder, const char *side, int number, const kernweave_port *port,
                      const kernweave_tensor *tensor) {
    char path[TEXT_BYTES], header[TEXT_BYTES], type[16];
    if (snprintf(path, sizeof path, "%s/%s%d.npy", folder, side, number) >= (int)sizeof path)
        die(folder, "the path is too long");
    npy_type(port, type, sizeof type);
    int length = sprintf(header, "{'descr': '<%s, 'fortran_order': False, 'shape': (", type);
    size_t bytes = (size_t)port->element_bytes;
    for (int axis = 0; axis < tensor->rank; axis++) {
        length += sprintf(header + length, "%" PRId64 ", ", tensor->shape[axis]);
        bytes *= (size_t)tensor->shape[axis];
    }
    length += sprintf(header + length, ")}");
    while ((NPY_PREAMBLE + length + 1) % NPY_ALIGNMENT) header[length++] = ' ';
    header[length++] = '\n';

    FILE *file = fopen(path, "wb");
    if (!file) die(path, strerror(errno));
    fwrite(NPY_MAGIC, 1, sizeof NPY_MAGIC, file);
    fputc(length % 256, file);
    fputc(length / 256, file);
    fwrite(header, 1, (size_t)length, file);
    if (bytes) fwrite(tensor->data, 1, bytes, file);
    if (ferror(file) || fclose(file)) die(path, "cannot write it");
    printf("%s: %s\n", path, port->name);
}

static void describe(const char *side, const kernweave_port *(*port_at)(int)) {
    const kernweave_port *port;
    for (int number = 0; (port = port_at(number)); number++) {
        printf("%s %d: %s, %s [", side, number, port->name, port->dtype_name);
        for (int axis = 0; axis < port->rank; axis++) {
            if (axis) printf(", ");
            if (port->shape[axis] < 0) printf("?");
            else printf("%" PRId64, port->shape[axis]);
        }
        printf("]%s\n", port->is_updated ? ", updated" : "");
    }
}

int main(int count, char **arguments) {
    if (count != 4 + API(input_count)) {
        describe("input", API(input));
        describe("output", API(output));
        fprintf(stderr, "usage: %s WEIGHTS THREADS FOLDER INPUT.npy...\n", arguments[0]);
        return count == 1 ? 0 : 2;
    }
    const char *program = arguments[0], *weights = arguments[1], *folder = arguments[3];
    char *end;
    long threads = strtol(arguments[2], &end, 10);
    if (*end || threads != (int)threads) die(arguments[2], "not a number of threads");

    kernweave_error error;
    API(model) *model;
    if (API(open)(&model, weights, (int)threads, &error)) die(program, error.message);

    // One spare element each, since C has no empty arrays.
    kernweave_tensor inputs[API(input_count) + 1], outputs[API(output_count) + 1];
    for (int n = 0; n < API(input_count); n++) inputs[n] = read_npy(arguments[4 + n], API(input)(n));
    if (API(output_shapes)(inputs, outputs, &error)) die(program, error.message);
    // An output whose size only a run can tell has -1 bytes. Without data, the run allocates it.
    for (int n = 0; n < API(output_count); n++)
        outputs[n].data = outputs[n].bytes < 0 ? NULL : allocate(outputs[n].bytes);
    if (API(run)(model, inputs, outputs, &error)) die(program, error.message);
    printf("ran on %d threads\n", API(threads)(model));
    API(close)(model);

    for (int n = 0; n < API(output_count); n++) {
        write_npy(folder, "output", n, API(output)(n), &outputs[n]);
        free(outputs[n].data);
    }
    for (int n = 0; n < API(input_count); n++) {
        if (API(input)(n)->is_updated) write_npy(folder, "input", n, API(input)(n), &inputs[n]);
        free(inputs[n].data);
    }
    return 0;
}
