/* Latency and bandwidth between two MPI ranks, measured as the OSU benchmarks do.
 * Arguments: each rank's CPU, the seconds for each figure, and then the sizes.
 * Prints a line for each size: half a round trip in microseconds, and megabytes a second. */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW = 64, BATCHES = 9 };

static int rank;
static char *out, *in;

static void round_trip(int size) {
    if (rank == 0) MPI_Send(out, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(in, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(out, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

/* WINDOW messages at once, and an empty answer. */
static void window(int size) {
    MPI_Request requests[WINDOW];
    for (int i = 0; i < WINDOW; i++) {
        if (rank == 0) MPI_Isend(out, size, MPI_BYTE, 1, 1, MPI_COMM_WORLD, requests + i);
        if (rank == 1) MPI_Irecv(in, size, MPI_BYTE, 0, 1, MPI_COMM_WORLD, requests + i);
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, 1, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(NULL, 0, MPI_BYTE, 0, 2, MPI_COMM_WORLD);
}

/* Seconds for each of `repeats` steps, by rank 0's clock. */
static double time_batch(void (*step)(int), int size, int repeats) {
    double start = MPI_Wtime();
    for (int i = 0; i < repeats; i++) step(size);
    double each = (MPI_Wtime() - start) / repeats;
    MPI_Bcast(&each, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return each;
}

static int compare(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

/* The median batch's seconds for one step. Finding the size of a batch is the warm-up. */
static double measure(void (*step)(int), int size, double seconds) {
    int repeats = 1;
    time_batch(step, size, 1);
    while (time_batch(step, size, repeats) * repeats < seconds / BATCHES / 2) repeats *= 2;
    double batches[BATCHES];
    for (int i = 0; i < BATCHES; i++) batches[i] = time_batch(step, size, repeats);
    qsort(batches, BATCHES, sizeof *batches, compare);
    return batches[BATCHES / 2];
}

int main(int argc, char **argv) {
    /* Before MPI_Init, so that its threads share the rank's CPU, as under `--bind-to core`. */
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(argv[1 + atoi(getenv("OMPI_COMM_WORLD_RANK"))]), &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus) != 0) return 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    for (char **text = argv + 4; *text; text++) {
        int size = atoi(*text), room = (size + 4095) / 4096 * 4096;
        out = memset(aligned_alloc(4096, room), 'a' + rank, size);
        in = memset(aligned_alloc(4096, room), 0, size);
        double latency = measure(round_trip, size, atof(argv[3])) / 2;
        double bandwidth = (double)size * WINDOW / measure(window, size, atof(argv[3]));
        if (in[0] != 'b' - rank || memcmp(in, in + 1, size - 1) != 0) MPI_Abort(MPI_COMM_WORLD, 1);
        if (rank == 0) printf("%.4f %.2f\n", latency * 1e6, bandwidth / 1e6);
        free(out), free(in);
    }
    return MPI_Finalize();
}
