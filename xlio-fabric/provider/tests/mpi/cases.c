/* MPI programs that check every byte that they get. Each argument names a case; rank 0 prints
 * "passed NAME" after it. The variable SHRINK divides sizes and counts, for slow machines. */
#include <mpi.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "rank %d, line %d: expected %s\n", rank, __LINE__, #condition);        \
            MPI_Abort(WORLD, 1);                                                                   \
        }                                                                                          \
    } while (0)

static int rank, ranks, shrink;

/* The rank `distance` further round the ring. */
static int ahead(int distance) { return (rank + distance + ranks) % ranks; }

static uint8_t byte_at(size_t index, int seed) { return (index + seed) * 2654435761u >> 13; }

static uint8_t *pattern(size_t len, int seed) {
    uint8_t *bytes = malloc(len + 1);
    for (size_t index = 0; index < len; index++) bytes[index] = byte_at(index, seed);
    return bytes;
}

static int is_pattern(const uint8_t *bytes, size_t len, int seed) {
    size_t index = 0;
    while (index < len && bytes[index] == byte_at(index, seed)) index++;
    return index == len;
}

/* Sizes on both sides of each change of protocol, between every two ranks and to oneself. */
static void point_to_point(void) {
    int sizes[] = {0, 1, 8, 72, 73, 4096, 4097, 8300, 65536, 65537, 300001, 5000001 / shrink};
    for (int *len = sizes; len < sizes + LENGTH(sizes); len++)
        for (int distance = 0; distance < ranks; distance++) {
            int from = ahead(-distance), count;
            uint8_t *out = pattern(*len, rank), *in = calloc(*len + 1, 1);
            MPI_Status status;
            MPI_Sendrecv(out, *len, MPI_BYTE, ahead(distance), 1, in, *len + 1, MPI_BYTE, from, 1,
                         WORLD, &status);
            MPI_Get_count(&status, MPI_BYTE, &count);
            EXPECT(count == *len && is_pattern(in, *len, from) && in[*len] == 0);
            free(out), free(in);
        }
}

/* Wildcards take messages in the order sent, whatever their sizes. */
static void matching_order(void) {
    enum { MESSAGES = 12, LARGE = 100000 };
    MPI_Request sends[MESSAGES];
    uint8_t *out = pattern(LARGE, rank), *in = malloc(LARGE);
    for (int tag = 0; rank != 0 && tag < MESSAGES; tag++)
        MPI_Isend(out, tag % 3 ? tag : LARGE, MPI_BYTE, 0, tag, WORLD, sends + tag);
    if (rank != 0) MPI_Waitall(MESSAGES, sends, MPI_STATUSES_IGNORE);
    int *next_tag = calloc(ranks, sizeof(int));
    for (int left = (ranks - 1) * MESSAGES; rank == 0 && left > 0; left--) {
        MPI_Status status;
        MPI_Recv(in, LARGE, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        int tag = next_tag[status.MPI_SOURCE]++;
        EXPECT(status.MPI_TAG == tag && is_pattern(in, tag % 3 ? tag : LARGE, status.MPI_SOURCE));
    }
    MPI_Barrier(WORLD);

    /* Of a wildcard and a directed receive, the one posted first gets the first message. */
    int values[3], sources[3] = {MPI_ANY_SOURCE, ahead(-1), MPI_ANY_SOURCE};
    MPI_Request receives[3];
    for (int i = 0; i < 3; i++)
        MPI_Irecv(values + i, 1, MPI_INT, sources[i], 50, WORLD, receives + i);
    MPI_Barrier(WORLD);
    for (int i = 0; i < 3; i++) MPI_Send(&i, 1, MPI_INT, ahead(1), 50, WORLD);
    MPI_Waitall(3, receives, MPI_STATUSES_IGNORE);
    EXPECT(values[0] == 0 && values[1] == 1 && values[2] == 2);
    free(out), free(in), free(next_tag);
}

static void probes_and_errors(void) {
    MPI_Request request;
    MPI_Status status;
    int count, flag, class;
    for (int len = 20; len <= 200000; len *= 100) {
        uint8_t *out = pattern(len, rank), *in = malloc(len);
        MPI_Message message;
        MPI_Issend(out, len, MPI_BYTE, ahead(1), 2, WORLD, &request);
        MPI_Probe(ahead(-1), 2, WORLD, &status);
        MPI_Get_count(&status, MPI_BYTE, &count);
        MPI_Test(&request, &flag, IGNORE);
        EXPECT(count == len && !flag);
        MPI_Barrier(WORLD);
        MPI_Recv(in, len, MPI_BYTE, ahead(-1), 2, WORLD, IGNORE);
        MPI_Wait(&request, IGNORE);
        EXPECT(is_pattern(in, len, ahead(-1)));

        MPI_Isend(out, len, MPI_BYTE, ahead(-1), 3, WORLD, &request);
        MPI_Mprobe(MPI_ANY_SOURCE, 3, WORLD, &message, &status);
        MPI_Iprobe(MPI_ANY_SOURCE, 3, WORLD, &flag, IGNORE);
        MPI_Mrecv(in, len, MPI_BYTE, &message, IGNORE);
        MPI_Wait(&request, IGNORE);
        EXPECT(!flag && status.MPI_SOURCE == ahead(1) && is_pattern(in, len, ahead(1)));

        MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
        MPI_Isend(out, len, MPI_BYTE, ahead(1), 4, WORLD, &request);
        MPI_Error_class(MPI_Recv(in, len - 1, MPI_BYTE, ahead(-1), 4, WORLD, IGNORE), &class);
        MPI_Wait(&request, IGNORE);
        MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
        EXPECT(class == MPI_ERR_TRUNCATE);
        free(out), free(in);
    }
    MPI_Irecv(&count, 1, MPI_INT, MPI_ANY_SOURCE, 5, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &flag);
    EXPECT(flag);
}

/* MPICH passes a type with few blocks to the provider as a vector of buffers. */
static void strided(void) {
    for (int block = 10; block <= 100000; block *= 100) {
        MPI_Datatype type;
        MPI_Type_vector(4, block, 2 * block, MPI_BYTE, &type);
        MPI_Type_commit(&type);
        uint8_t *out = pattern(8 * block, rank), *in = calloc(8, block);
        MPI_Sendrecv(out, 1, type, ahead(1), 6, in, 1, type, ahead(-1), 6, WORLD, IGNORE);
        for (int i = 0; i < 8 * block; i++)
            EXPECT(in[i] == (i / block % 2 ? 0 : byte_at(i, ahead(-1))));
        MPI_Type_free(&type);
        free(out), free(in);
    }
}

static void matching(void) { matching_order(), probes_and_errors(), strided(); }

static void collectives_on(MPI_Comm group, int count) {
    int me, size;
    MPI_Comm_rank(group, &me);
    MPI_Comm_size(group, &size);
    long *out = malloc(sizeof(long) * count * size), *in = malloc(sizeof(long) * count * size);
    for (int i = 0; i < count * size; i++) out[i] = in[i] = me * 1000000L + i;
    MPI_Bcast(in, count, MPI_LONG, size - 1, group);
    for (int i = 0; i < count; i++) EXPECT(in[i] == (size - 1) * 1000000L + i);
    MPI_Request request;
    MPI_Iallreduce(out, in, count, MPI_LONG, MPI_SUM, group, &request);
    MPI_Wait(&request, IGNORE);
    for (int i = 0; i < count; i++) EXPECT(in[i] == size * (size - 1) * 500000L + (long)size * i);
    MPI_Allgather(out, count, MPI_LONG, in, count, MPI_LONG, group);
    for (int i = 0; i < count * size; i++) EXPECT(in[i] == i / count * 1000000L + i % count);
    MPI_Alltoall(out, count, MPI_LONG, in, count, MPI_LONG, group);
    for (int i = 0; i < count * size; i++)
        EXPECT(in[i] == i / count * 1000000L + me * count + i % count);
    MPI_Scan(out, in, count, MPI_LONG, MPI_MAX, group);
    EXPECT(memcmp(out, in, sizeof(long) * count) == 0);
    free(out), free(in);
}

static void collectives(void) {
    MPI_Comm half;
    MPI_Comm_split(WORLD, rank % 2, -rank, &half);
    for (int count = 1; count <= 90000 / shrink; count *= 300) {
        collectives_on(WORLD, count);
        collectives_on(half, count);
    }
    MPI_Comm_free(&half);
}

static MPI_Win window_on(void *memory, size_t len, int unit) {
    MPI_Info info;
    MPI_Win window;
    MPI_Info_create(&info);
    /* Without these, MPICH does its atomics with messages of its own. */
    MPI_Info_set(info, "disable_shm_accumulate", "true");
    MPI_Info_set(info, "accumulate_ops", "same_op");
    MPI_Win_create(memory, len, unit, info, WORLD, &window);
    MPI_Info_free(&info);
    return window;
}

static void puts_and_gets(void) {
    for (int len = 3; len <= 3000000 / shrink; len *= 100) {
        uint8_t *mine = calloc(len + 1, 1), *bytes = pattern(len, rank);
        MPI_Win window = window_on(mine, len + 1, 1);
        MPI_Win_fence(0, window);
        MPI_Put(bytes, len, MPI_BYTE, ahead(1), 1, len, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        EXPECT(mine[0] == 0 && is_pattern(mine + 1, len, ahead(-1)));
        MPI_Get(bytes, len, MPI_BYTE, ahead(-1), 1, len, MPI_BYTE, window);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        EXPECT(is_pattern(bytes, len, ahead(-2)));
        MPI_Win_free(&window);
        free(mine), free(bytes);
    }
}

/* All ranks work on the last one's memory at once. */
static void contended_atomics(void) {
    enum { TICKET, LOCKED, OWNER, ROW, ROW_LEN = 100, ROUNDS = 10 };
    long *cells = calloc(ROW + ROW_LEN, sizeof(long)), ones[ROW_LEN], value, tickets = 0;
    long nobody = 0, me = rank + 1, total = ranks * ROUNDS;
    int last = ranks - 1;
    for (int i = 0; i < ROW_LEN; i++) ones[i] = 1;
    MPI_Win window = window_on(cells, (ROW + ROW_LEN) * sizeof(long), sizeof(long));
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Win_lock(MPI_LOCK_SHARED, last, 0, window);
        MPI_Fetch_and_op(ones, &value, MPI_LONG, last, TICKET, MPI_SUM, window);
        MPI_Accumulate(ones, ROW_LEN, MPI_LONG, last, ROW, ROW_LEN, MPI_LONG, MPI_SUM, window);
        MPI_Win_unlock(last, window);
        tickets += value;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, last, 0, window);
        MPI_Get(&value, 1, MPI_LONG, last, LOCKED, 1, MPI_LONG, window);
        MPI_Win_flush(last, window);
        value++;
        MPI_Put(&value, 1, MPI_LONG, last, LOCKED, 1, MPI_LONG, window);
        MPI_Win_unlock(last, window);
    }
    MPI_Win_lock(MPI_LOCK_SHARED, last, 0, window);
    MPI_Compare_and_swap(&me, &nobody, &value, MPI_LONG, last, OWNER, window);
    MPI_Win_unlock(last, window);
    long sums[2] = {tickets, value == nobody};
    MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_LONG, MPI_SUM, WORLD);
    EXPECT(sums[0] == total * (total - 1) / 2 && sums[1] == 1);
    MPI_Win_free(&window);
    EXPECT(rank != last || (cells[TICKET] == total && cells[LOCKED] == total));
    for (int i = 0; rank == last && i < ROW_LEN; i++) EXPECT(cells[ROW + i] == total);
    free(cells);
}

static void one_sided(void) { puts_and_gets(), contended_atomics(); }

/* All receives are posted before the first send. */
static void posted_flood(void) {
    int count = 20000 / shrink, *values = malloc(count * sizeof(int));
    MPI_Request *requests = malloc(count * sizeof *requests);
    for (int i = 0; i < count; i++)
        MPI_Irecv(values + i, 1, MPI_INT, ahead(-1), 7, WORLD, requests + i);
    MPI_Barrier(WORLD);
    for (int i = 0; i < count; i++) MPI_Send(&i, 1, MPI_INT, ahead(1), 7, WORLD);
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < count; i++) EXPECT(values[i] == i);
    free(values), free(requests);
}

/* Each rank floods both neighbours, and a barrier's messages have to get past all of that. */
static void flood(int count, int len) {
    uint8_t *out = pattern(len + count, rank), *in = malloc(len);
    MPI_Request *requests = malloc(2 * count * sizeof *requests);
    for (int i = 0; i < 2 * count; i++)
        MPI_Isend(out + i / 2, len, MPI_BYTE, ahead(i % 2 ? 1 : -1), 8 + i % 2, WORLD,
                  requests + i);
    MPI_Barrier(WORLD);
    for (int i = 0; i < 2 * count; i++) {
        int side = i / count, from = ahead(side ? -1 : 1);
        MPI_Recv(in, len, MPI_BYTE, from, 8 + side, WORLD, IGNORE);
        EXPECT(is_pattern(in, len, from + i % count));
    }
    MPI_Waitall(2 * count, requests, MPI_STATUSES_IGNORE);
    free(out), free(in), free(requests);
}

static void unexpected_floods(void) {
    flood(shrink > 1 ? 4200 : 30000, 8);
    flood(1200 / shrink, 8192);
}

/* The last rank does not call MPI for longer than the tests' timeout, while rank 0 waits for it. */
static void computing_peer(void) {
    uint8_t *bytes = pattern(1000000, rank);
    if (rank == 0) MPI_Send(bytes, 1000000, MPI_BYTE, ranks - 1, 10, WORLD);
    if (rank == ranks - 1) {
        sleep(5);
        MPI_Recv(bytes, 1000000, MPI_BYTE, 0, 10, WORLD, IGNORE);
        EXPECT(is_pattern(bytes, 1000000, 0));
    }
    free(bytes);
}

/* The first message to a peer must leave without another call. Run it first: the sender waits,
 * outside MPI, for a file that the receiver makes. */
static void first_message(void) {
    if (rank == 0) {
        MPI_Send(&rank, 1, MPI_INT, ranks - 1, 11, WORLD);
        while (unlink(getenv("MARKER")) != 0) usleep(1000);
    } else if (rank == ranks - 1) {
        int value;
        MPI_Recv(&value, 1, MPI_INT, 0, 11, WORLD, IGNORE);
        EXPECT(value == 0 && fclose(fopen(getenv("MARKER"), "w")) == 0);
    }
}

/* More bytes than 31 bits count. The sender's pages are mostly never touched. */
static void huge_message(void) {
    int count = (1 << 28) + 1, step = 1 << 20;
    long *values = calloc(count, sizeof(long));
    for (int i = 0; rank == 0 && i < count; i += step) values[i] = i + 1;
    if (rank == 0) MPI_Send(values, count, MPI_LONG, ranks - 1, 12, WORLD);
    if (rank == ranks - 1) MPI_Recv(values, count, MPI_LONG, 0, 12, WORLD, IGNORE);
    for (int i = 0; rank == ranks - 1 && i < count; i += step) EXPECT(values[i] == i + 1);
    free(values);
}

/* The last rank is killed. Each of the others must get errors, and not wait for it for ever. */
static void killed_rank(void) {
    point_to_point();
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    int last = ranks - 1, value;
    uint8_t *bytes = pattern(1000000, rank);
    for (int other = 0; rank == last && other < last; other++) MPI_Probe(other, 13, WORLD, IGNORE);
    if (rank == last) raise(SIGKILL);
    EXPECT(MPI_Send(bytes, 1000000, MPI_BYTE, last, 13, WORLD) != MPI_SUCCESS);
    EXPECT(MPI_Recv(&value, 1, MPI_INT, last, 13, WORLD, IGNORE) != MPI_SUCCESS);
    MPI_Sendrecv(&rank, 1, MPI_INT, (rank + 1) % last, 14, &value, 1, MPI_INT, MPI_ANY_SOURCE, 14,
                 WORLD, IGNORE);
    EXPECT((value + 1) % last == rank);
    printf("rank %d survived\n", rank);
    fflush(stdout);
    pause();
}

int main(int argc, char **argv) {
#define CASE(name)                                                                                 \
    { #name, name }
    const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {CASE(point_to_point), CASE(matching),      CASE(collectives),
                 CASE(one_sided),      CASE(posted_flood),  CASE(unexpected_floods),
                 CASE(computing_peer), CASE(first_message), CASE(huge_message),
                 CASE(killed_rank)};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    shrink = getenv("SHRINK") ? atoi(getenv("SHRINK")) : 1;
    for (char **name = argv + 1; *name; name++) {
        int index = 0;
        while (index < LENGTH(cases) && strcmp(cases[index].name, *name) != 0) index++;
        EXPECT(index < LENGTH(cases));
        cases[index].run();
        MPI_Barrier(WORLD);
        if (rank == 0) printf("passed %s\n", *name), fflush(stdout);
    }
    return MPI_Finalize();
}
