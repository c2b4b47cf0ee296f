/* One thread pushes and another receives, through tmq's C ABI or through ZeroMQ's inproc sockets.
 *
 *   driver WAY READERS BYTES    prints the deliveries a second that arrived, in order
 *   driver WAY 0 BYTES          prints the median and 99th percentile of the wake-up time, in microseconds
 */
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <tmq.h>
#include <zmq.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

enum { MAX_READERS = 1000, BATCH = 256, WAKE_UPS = 2000 };

static const char *way;
static size_t readers, bytes, capacity;
static bool zeromq, by_descriptor, in_batches, timing_wake_ups;
static tmq_channel *channel;
static tmq_reader *reader[MAX_READERS];
static void *publisher, *subscriber[MAX_READERS];
static uint64_t next[MAX_READERS], stamps[WAKE_UPS];
static double wake_ups[WAKE_UPS];
static _Alignas(128) atomic_ulong received_by_all;
static _Alignas(128) atomic_bool stop;

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static void pin(int nth) {
    cpu_set_t allowed, one;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&one);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && nth-- == 0) CPU_SET(cpu, &one);
    sched_setaffinity(0, sizeof one, &one);
}

static inline void see(uint64_t *expected, const void *data) {
    uint64_t number;
    memcpy(&number, data, sizeof number);
    CHECK(number == (*expected)++);
}

/* Takes up to a batch for one reader. The first reader waits for it. */
static void receive(size_t index) {
    uint64_t expected = next[index];
    if (zeromq) {
        zmq_msg_t message;
        zmq_msg_init(&message);
        for (int n = 0; n < (timing_wake_ups ? 1 : BATCH) && zmq_msg_recv(&message, subscriber[index], index || n ? ZMQ_DONTWAIT : 0) >= 0; n++)
            see(&expected, zmq_msg_data(&message));
        zmq_msg_close(&message);
    } else {
        static tmq_message batch[BATCH];
        size_t count;
        if (by_descriptor && index == 0) {
            struct pollfd ready = {.events = POLLIN};
            tmq_reader_fd(reader[0], &ready.fd);
            poll(&ready, 1, 100);
        }
        tmq_status status = tmq_reader_recv_batch(reader[index], index || by_descriptor ? 0 : 100, batch, capacity, &count);
        CHECK(status == TMQ_OK || status == TMQ_TIMEOUT);
        for (size_t n = 0; n < count; n++) see(&expected, batch[n].data);
    }
    next[index] = expected;
}

static void *receive_until_stopped(void *unused) {
    pin(1);
    for (uint64_t reported = 0; !stop;) {
        uint64_t least = UINT64_MAX;
        for (size_t index = 0; index < readers; index++) {
            receive(index);
            least = next[index] < least ? next[index] : least;
        }
        if (timing_wake_ups && least > reported) wake_ups[least - 1] = (now() - stamps[least - 1]) / 1e3;
        if (least >= reported + (timing_wake_ups ? 1 : 64)) atomic_store_explicit(&received_by_all, reported = least, memory_order_release);
    }
    return unused;
}

static void push(char *payload, uint64_t number) {
    memcpy(payload, &number, sizeof number);
    CHECK(zeromq ? zmq_send(publisher, payload, bytes, 0) >= 0 : tmq_channel_push(channel, payload, bytes, NULL) == TMQ_OK);
}

static void set_up(void) {
    if (zeromq) {
        void *context = zmq_ctx_new();
        int unlimited = 0, yes = 1, patience = 100;
        publisher = zmq_socket(context, ZMQ_XPUB);
        zmq_setsockopt(publisher, ZMQ_SNDHWM, &unlimited, sizeof unlimited);
        zmq_setsockopt(publisher, ZMQ_XPUB_VERBOSE, &yes, sizeof yes);
        zmq_bind(publisher, "inproc://bench");
        for (size_t index = 0; index < readers; index++) {
            subscriber[index] = zmq_socket(context, ZMQ_SUB);
            zmq_setsockopt(subscriber[index], ZMQ_RCVHWM, &unlimited, sizeof unlimited);
            zmq_setsockopt(subscriber[index], ZMQ_RCVTIMEO, &patience, sizeof patience);
            zmq_connect(subscriber[index], "inproc://bench");
            zmq_setsockopt(subscriber[index], ZMQ_SUBSCRIBE, "", 0);
            CHECK(zmq_recv(publisher, &yes, 0, 0) == 1);
        }
    } else {
        tmq_engine *engine;
        CHECK(tmq_engine_new(NULL, &engine) == TMQ_OK && tmq_channel_open(engine, TMQ_CHANNEL, "a", 1, &channel) == TMQ_OK);
        for (size_t index = 0; index < readers; index++)
            CHECK(tmq_reader_new(engine, &reader[index]) == TMQ_OK && tmq_reader_subscribe(reader[index], "a", TMQ_NOW) == TMQ_OK);
    }
}

static int ascending(const void *a, const void *b) { return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b); }

static void time_wake_ups(char *payload) {
    for (uint64_t number = 0; number < WAKE_UPS; number++) {
        nanosleep(&(struct timespec){0, 200000}, NULL);
        stamps[number] = now();
        push(payload, number);
        while (received_by_all <= number) sched_yield();
    }
    qsort(wake_ups, WAKE_UPS, sizeof *wake_ups, ascending);
    printf("%f %f\n", wake_ups[WAKE_UPS / 2], wake_ups[WAKE_UPS * 99 / 100]);
}

/* Pushes the next 128 messages. */
static void push_many(char *payloads, uint64_t first) {
    tmq_bytes batch[128];
    for (uint64_t n = 0, number = first; n < 128; n++, number++) {
        if (in_batches) batch[n] = (tmq_bytes){memcpy(payloads + n * bytes, &number, sizeof number), bytes};
        else push(payloads, number);
    }
    if (in_batches) CHECK(tmq_channel_push_batch(channel, batch, 128, NULL) == TMQ_OK);
}

/* The pusher stays within a window of the slowest reader, so that no system drops anything. */
static void time_flood(char *payload) {
    const uint64_t window = bytes <= 256 ? 32768 : bytes <= 32768 ? (8 << 20) / bytes : 256;
    uint64_t sent = 0, received = 0, started = 0;
    for (int second = 0; second < 2; second++) {
        received = received_by_all, started = now();
        while (now() - started < 1000000000)
            if (sent < received_by_all + window - 128) push_many(payload, sent), sent += 128;
    }
    printf("%f\n", (received_by_all - received) * readers * 1e9 / (now() - started));
}

int main(int argc, char **argv) {
    pthread_t receiver;
    CHECK(argc == 4);
    way = argv[1], readers = atol(argv[2]), bytes = atol(argv[3]);
    zeromq = strcmp(way, "zeromq") == 0, by_descriptor = strcmp(way, "tmq-epoll") == 0;
    in_batches = strcmp(way, "tmq-batch") == 0;
    capacity = strcmp(way, "tmq-single") == 0 ? 1 : BATCH;
    if ((timing_wake_ups = readers == 0)) readers = 1;
    CHECK(readers <= MAX_READERS && bytes >= 8);
    set_up();
    pthread_create(&receiver, NULL, receive_until_stopped, NULL);
    pin(0);
    (timing_wake_ups ? time_wake_ups : time_flood)(calloc(128, bytes));
    stop = true;
    return pthread_join(receiver, NULL);
}
