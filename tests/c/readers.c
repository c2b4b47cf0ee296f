#define _POSIX_C_SOURCE 200809L
#include "check.h"
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>

static bool readable(int fd, int timeout_ms) { return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms) == 1; }

static tmq_reader *reader_of_a(tmq_engine *engine) {
    tmq_reader *reader;
    OK(tmq_reader_new(engine, &reader));
    OK(tmq_reader_subscribe(reader, "a", TMQ_NOW));
    return reader;
}

static void flood(tmq_engine *engine, int count) {
    static const char filler[1000];
    while (count--) OK(tmq_push(engine, "a", filler, sizeof filler, NULL));
}

static void one_stream_in_any_portions(void) {
    tmq_engine *engine = new_engine();
    tmq_reader *reader = reader_of_a(engine);
    tmq_message one, batch[8], *kept;
    size_t count;

    OK(tmq_reader_psubscribe(reader, "b*", TMQ_NOW));
    CHECK(tmq_reader_try_recv(reader, &one) == TMQ_TIMEOUT && tmq_reader_recv(reader, 5, &one) == TMQ_TIMEOUT);
    push(engine, "a", "1"), push(engine, "bc", "2"), push(engine, "a", "3"), push(engine, "bc", "4"), push(engine, "a", "5");
    CHECK(tmq_reader_try_recv(reader, &one) == TMQ_OK && says(&one, "1"));
    OK(tmq_reader_recv_batch(reader, TMQ_FOREVER, batch, 2, &count));
    OK(tmq_reader_punsubscribe(reader, "b*"));
    CHECK(count == 2 && says(&batch[0], "2") && says(&batch[1], "3") && strcmp(batch[0].pattern, "b*") == 0);
    OK(tmq_message_keep(&batch[0], &kept));
    CHECK(tmq_reader_recv_batch(reader, 0, batch, 8, &count) == TMQ_OK && count == 1 && says(batch, "5"));
    OK(tmq_reader_unsubscribe(reader, "a"));
    push(engine, "a", "6");
    CHECK(tmq_reader_recv_batch(reader, 0, batch, 8, &count) == TMQ_TIMEOUT && count == 0);
    tmq_engine_free(engine);
    tmq_reader_free(reader);
    CHECK(says(kept, "2") && strcmp(kept->channel, "bc") == 0 && strcmp(kept->pattern, "b*") == 0);
    tmq_message_free(kept);
}

static void a_gap_comes_alone_and_a_message_outlives_its_eviction(void) {
    tmq_options options = {.size = sizeof options, .max_memory = 1 << 17};
    tmq_engine *engine;
    tmq_reader *reader;
    tmq_message first, batch[16];
    size_t count, total;
    int fd;

    OK(tmq_engine_new(&options, &engine));
    reader = reader_of_a(engine);
    OK(tmq_reader_fd(reader, &fd));
    push(engine, "a", "first");
    OK(tmq_reader_try_recv(reader, &first));
    flood(engine, 1000);
    CHECK(says(&first, "first"));
    CHECK(tmq_reader_recv_batch(reader, 0, batch, 16, &count) == TMQ_GAP && count == 1 && batch->len == 0);
    for (total = batch->missed; tmq_reader_recv_batch(reader, 0, batch, 16, &count) == TMQ_OK;) total += count;
    CHECK(total == 1000);
    tmq_reader_free(reader);
    tmq_engine_free(engine);
}

static void the_descriptor_is_readable_while_messages_remain(void) {
    tmq_engine *engine = new_engine();
    tmq_reader *reader = reader_of_a(engine);
    tmq_message message;
    int fd, again;

    push(engine, "b", "early");
    OK(tmq_reader_fd(reader, &fd));
    CHECK(tmq_reader_fd(reader, &again) == TMQ_OK && again == fd && !readable(fd, 0));
    for (int count = 1; count < 300; count *= 4) {
        flood(engine, count);
        for (int left = count; left > 0; left--) CHECK(readable(fd, 0) && tmq_reader_try_recv(reader, &message) == TMQ_OK);
        CHECK(!readable(fd, 0));
    }
    OK(tmq_reader_subscribe(reader, "b", TMQ_OLDEST));
    CHECK(readable(fd, 0));
    OK(tmq_reader_unsubscribe(reader, "b"));
    CHECK(tmq_reader_try_recv(reader, &message) == TMQ_TIMEOUT && !readable(fd, 0));
    tmq_reader_close(reader);
    CHECK(readable(fd, 0) && tmq_reader_try_recv(reader, &message) == TMQ_CLOSED && readable(fd, 0));
    tmq_reader_free(reader);
    tmq_engine_free(engine);
}

enum { COUNT = 20000 };

static void *count_up(void *engine) {
    for (int n = 0; n < COUNT; n++) {
        OK(tmq_push(engine, "a", &n, sizeof n, NULL));
        if (n % 7 == 0) sched_yield();
    }
    return NULL;
}

static void no_wake_up_is_lost(void) {
    tmq_engine *engine = new_engine();
    tmq_reader *reader = reader_of_a(engine);
    tmq_message message;
    pthread_t pusher;
    int fd;

    OK(tmq_reader_fd(reader, &fd));
    pthread_create(&pusher, NULL, count_up, engine);
    for (int next = 0; next < COUNT;) {
        CHECK(readable(fd, 60000));
        if (tmq_reader_try_recv(reader, &message) == TMQ_OK) CHECK(*(const int *)message.data == next++);
    }
    pthread_join(pusher, NULL);
    tmq_reader_free(reader);
    tmq_engine_free(engine);
}

static void an_edge_follows_every_timeout(void) {
    tmq_engine *engine = new_engine();
    tmq_reader *reader = reader_of_a(engine);
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    tmq_message message;
    pthread_t pusher;
    int fd, loop = epoll_create1(0);

    push(engine, "b", "history");
    CHECK(tmq_reader_fd(reader, &fd) == TMQ_OK && epoll_ctl(loop, EPOLL_CTL_ADD, fd, &event) == 0);
    pthread_create(&pusher, NULL, count_up, engine);
    for (int received = 0; received < COUNT;) {
        CHECK(epoll_wait(loop, &event, 1, 60000) == 1);
        OK(tmq_reader_subscribe(reader, "b", TMQ_OLDEST));
        epoll_wait(loop, &event, 1, 0);
        OK(tmq_reader_unsubscribe(reader, "b"));
        while (tmq_reader_try_recv(reader, &message) == TMQ_OK) received++;
    }
    pthread_join(pusher, NULL);
    tmq_reader_free(reader);
    tmq_engine_free(engine);
}

static void *block(void *reader) {
    tmq_message message;
    tmq_status status;
    while ((status = tmq_reader_recv(reader, TMQ_FOREVER, &message)) == TMQ_ERR_BUSY) sched_yield();
    CHECK(status == TMQ_CLOSED);
    return NULL;
}

static void closing_wakes_whoever_is_blocked(void) {
    tmq_engine *engine = new_engine();
    tmq_reader *reader = reader_of_a(engine);
    tmq_message message;
    pthread_t blocked;

    pthread_create(&blocked, NULL, block, reader);
    while (tmq_reader_try_recv(reader, &message) != TMQ_ERR_BUSY) sched_yield();
    poll(NULL, 0, 50);
    tmq_reader_close(reader);
    pthread_join(blocked, NULL);
    tmq_reader_free(reader);
    tmq_engine_free(engine);
}

int main(void) {
    one_stream_in_any_portions();
    a_gap_comes_alone_and_a_message_outlives_its_eviction();
    the_descriptor_is_readable_while_messages_remain();
    no_wake_up_is_lost();
    an_edge_follows_every_timeout();
    closing_wakes_whoever_is_blocked();
    return 0;
}
