/* One cursor for many topics, receiving up to a cursor, and polling patterns. */
#define _POSIX_C_SOURCE 200809L
#include "check.h"
#include <poll.h>
#include <pthread.h>
#include <sched.h>

static uint64_t engine_cursor(tmq_engine *engine) {
    uint64_t cursor;
    OK(tmq_engine_cursor(engine, &cursor));
    return cursor;
}

static int number(const tmq_message *message) { return *(const int *)message->data; }

/* Pushes the numbers below `count` to "a0", "a1" and "a2" in turn. */
static void push_numbers(tmq_engine *engine, int count) {
    for (int n = 0; n < count; n++) OK(tmq_push(engine, (char[]){'a', '0' + n % 3, 0}, &n, sizeof n, NULL));
}

static tmq_reader *reader_of(tmq_engine *engine, const char *channel, const char *pattern, uint64_t since) {
    tmq_reader *reader;
    OK(tmq_reader_new(engine, &reader));
    if (channel) OK(tmq_reader_subscribe(reader, channel, since));
    if (pattern) OK(tmq_reader_psubscribe(reader, pattern, since));
    return reader;
}

static tmq_status recv_until(tmq_reader *reader, uint64_t cursor, tmq_message *message) {
    size_t count;
    const tmq_status status = tmq_reader_recv_until(reader, cursor, message, 1, &count);
    CHECK(count == (status == TMQ_OK || status == TMQ_GAP));
    return status;
}

static void a_readers_cursor_is_after_what_was_handed_over(int count) {
    tmq_engine *engine = new_engine();
    const uint64_t start = engine_cursor(engine);
    tmq_message message, next;
    uint64_t cursor;

    push_numbers(engine, count);
    tmq_reader *reader = reader_of(engine, "a0", "a*", start);
    for (int n = 0; n < count; n++) {
        OK(tmq_reader_cursor(reader, &cursor));
        tmq_reader *resumed = reader_of(engine, "a0", "a*", cursor);
        CHECK(recv_until(resumed, TMQ_NOW, &next) == TMQ_OK && number(&next) == n);
        tmq_reader_free(resumed);

        OK(tmq_reader_try_recv(reader, &message));
        if (n % 3 == 0) {
            /* The channel has had it, and the pattern has not. */
            CHECK(tmq_reader_cursor(reader, &cursor) == TMQ_NO_CURSOR && cursor < message.timestamp);
            OK(tmq_reader_try_recv(reader, &message));
        }
        OK(tmq_reader_cursor(reader, &cursor));
        CHECK(cursor >= message.timestamp && number(&message) == n && strcmp(message.pattern, "a*") == 0);
    }
    tmq_reader_free(reader);
    tmq_engine_free(engine);
}

static void later_messages_wait_though_they_were_read_ahead(int count) {
    tmq_engine *engine = new_engine();
    const uint64_t start = engine_cursor(engine), early = push(engine, "b", "early");
    tmq_message message;
    uint64_t cursor;
    int fd;

    push_numbers(engine, count);
    const uint64_t end = engine_cursor(engine);
    push(engine, "a0", "late");
    tmq_reader *reader = reader_of(engine, NULL, "a*", start);
    OK(tmq_reader_fd(reader, &fd));
    CHECK(tmq_reader_try_recv(reader, &message) == TMQ_OK && number(&message) == 0);
    CHECK(recv_until(reader, message.timestamp, &message) == TMQ_CAUGHT_UP);

    OK(tmq_reader_subscribe(reader, "b", start));
    CHECK(tmq_reader_cursor(reader, &cursor) == TMQ_OK && cursor < early);
    CHECK(recv_until(reader, early, &message) == TMQ_OK && says(&message, "early"));
    CHECK(recv_until(reader, early, &message) == TMQ_CAUGHT_UP);

    for (int n = 1; n < count; n++) CHECK(recv_until(reader, end, &message) == TMQ_OK && number(&message) == n);
    CHECK(recv_until(reader, end, &message) == TMQ_CAUGHT_UP && poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) == 1);
    CHECK(tmq_reader_try_recv(reader, &message) == TMQ_OK && says(&message, "late"));
    tmq_reader_close(reader);
    CHECK(recv_until(reader, end, &message) == TMQ_CLOSED);
    tmq_reader_free(reader);
    tmq_engine_free(engine);
}

static void messages_outlive_their_eviction(int count) {
    static const char filler[1000];
    tmq_options options = {.size = sizeof options, .max_memory = 1 << 18};
    tmq_engine *engine;
    tmq_message message;
    uint64_t cursor;

    OK(tmq_engine_new(&options, &engine));
    tmq_reader *reader = reader_of(engine, NULL, "a*", TMQ_NOW);
    push_numbers(engine, count);
    OK(tmq_reader_try_recv(reader, &message));
    for (int n = 0; n < 2000; n++) OK(tmq_push(engine, (char[]){'a', '0' + n % 3, 0}, filler, sizeof filler, NULL));
    OK(tmq_reader_cursor(reader, &cursor));
    CHECK(number(&message) == 0 && strcmp(message.channel, "a0") == 0);
    CHECK(recv_until(reader, cursor, &message) == TMQ_CAUGHT_UP);
    for (int n = 1; n < count; n++) CHECK(tmq_reader_try_recv(reader, &message) == TMQ_OK && number(&message) == n);
    CHECK(tmq_reader_cursor(reader, &cursor) == TMQ_NO_CURSOR && tmq_reader_try_recv(reader, &message) == TMQ_GAP);
    tmq_reader_free(reader);
    tmq_engine_free(engine);
}

static void a_pattern_is_polled_with_its_channels(int count) {
    tmq_engine *engine = new_engine();
    tmq_batch *first, *rest, *empty;

    push(engine, "b", "unmatched");
    push_numbers(engine, count);
    OK(tmq_ppoll(engine, "a*", TMQ_OLDEST, 2, 0, &first));
    OK(tmq_poll_topic(engine, TMQ_PATTERN, "a*ignored", 2, first->cursor, 0, TMQ_FOREVER, &rest));
    OK(tmq_ppoll(engine, "a*", rest->cursor, 0, 2, &empty));
    tmq_engine_free(engine);
    CHECK(first->count == 2 && rest->count == (size_t)count - 2 && empty->count == 0);
    for (int n = 0; n < count; n++) {
        const tmq_message *message = n < 2 ? &first->messages[n] : &rest->messages[n - 2];
        CHECK(number(message) == n && strcmp(message->channel, (char[]){'a', '0' + n % 3, 0}) == 0);
        CHECK(strcmp(message->pattern, "a*") == 0 && message->pattern_len == 2);
    }
    tmq_batch_free(first), tmq_batch_free(rest), tmq_batch_free(empty);
}

static void count_gap(void *gaps, const tmq_message *message) { *(int *)gaps += message->missed != 0; }

static void a_missing_beginning_is_a_gap(int count) {
    tmq_engine *engine = new_engine();
    tmq_subscription *subscription;
    tmq_batch *batch;
    tmq_message message;

    push_numbers(engine, count);
    OK(tmq_engine_set_max_age(engine, 0));
    poll(NULL, 0, 2);
    for (uint32_t kind = TMQ_CHANNEL; kind <= TMQ_PATTERN; kind++) {
        int gaps = 0;
        tmq_subscribe_options options = {.size = sizeof options, .kind = kind, .name = "a0", .name_len = 2,
                                         .since = TMQ_OLDEST, .on_message = count_gap, .on_gap = count_gap, .user = &gaps};
        tmq_reader *reader = reader_of(engine, NULL, NULL, 0);

        CHECK(tmq_poll_topic(engine, kind, "a0", 2, TMQ_OLDEST, 0, 0, &batch) == TMQ_GAP && batch->count == 0);
        OK(tmq_reader_add(reader, kind, "a0", 2, TMQ_OLDEST));
        CHECK(recv_until(reader, TMQ_NOW, &message) == TMQ_GAP);
        OK(tmq_subscribe_with(engine, &options, &subscription));
        tmq_unsubscribe(subscription), tmq_reader_free(reader), tmq_batch_free(batch);
        CHECK(gaps > 0);
    }
    OK(tmq_poll(engine, "unused", TMQ_OLDEST, 0, 0, &batch));
    tmq_batch_free(batch);
    tmq_engine_free(engine);
}

enum { PUSHERS = 3, EACH = 2000 };

struct pusher {
    tmq_engine *engine;
    int id;
    pthread_t thread;
};

static void *push_to_many(void *argument) {
    const struct pusher *pusher = argument;
    char channel[16];
    for (int n = 0; n < EACH; n++) {
        const int payload[] = {n, pusher->id};
        snprintf(channel, sizeof channel, "a%d", n % 2 ? n : n % 12);
        OK(tmq_push(pusher->engine, channel, payload, sizeof payload, NULL));
        if (n % 50 == 0) sched_yield();
    }
    return NULL;
}

static void readers_take_over_from_each_other_while_threads_push(void) {
    tmq_engine *engine = new_engine();
    struct pusher pushers[PUSHERS];
    int next[PUSHERS] = {0};
    uint64_t cursor = engine_cursor(engine);
    tmq_message message;

    for (int id = 0; id < PUSHERS; id++) {
        pushers[id] = (struct pusher){.engine = engine, .id = id};
        pthread_create(&pushers[id].thread, NULL, push_to_many, &pushers[id]);
    }
    for (int received = 0; received < PUSHERS * EACH; sched_yield()) {
        tmq_reader *reader = reader_of(engine, NULL, "a*", cursor);
        const uint64_t goal = engine_cursor(engine);
        tmq_status status = TMQ_OK;
        for (int left = 100; left > 0 && (status = recv_until(reader, goal, &message)) == TMQ_OK; left--, received++) {
            CHECK(number(&message) == next[((const int *)message.data)[1]]++ && message.timestamp <= goal);
        }
        CHECK(status == TMQ_OK || status == TMQ_CAUGHT_UP);
        if (status == TMQ_CAUGHT_UP) cursor = goal;
        else OK(tmq_reader_cursor(reader, &cursor));
        tmq_reader_free(reader);
    }
    for (int id = 0; id < PUSHERS; id++) pthread_join(pushers[id].thread, NULL);
    tmq_engine_free(engine);
}

int main(void) {
    /* With the first count the channels stay light, and with the second they become heavy. */
    for (int count = 6; count <= 60; count *= 10) {
        a_readers_cursor_is_after_what_was_handed_over(count);
        later_messages_wait_though_they_were_read_ahead(count);
        messages_outlive_their_eviction(count);
        a_pattern_is_polled_with_its_channels(count);
        a_missing_beginning_is_a_gap(count);
    }
    readers_take_over_from_each_other_while_threads_push();
    return 0;
}
