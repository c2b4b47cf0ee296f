/* Options, pushes, polls, figures, and every way to call them wrongly. */
#include "check.h"

#define STRING(x) #x
#define EXPAND(x) STRING(x)

static void ignore(void *user, const tmq_message *message) { (void)user, (void)message; }

static void versions_and_texts(void) {
    CHECK(strcmp(tmq_version(), TMQ_VERSION) == 0);
    CHECK(strcmp(TMQ_VERSION, EXPAND(TMQ_VERSION_MAJOR) "." EXPAND(TMQ_VERSION_MINOR) "." EXPAND(TMQ_VERSION_PATCH)) == 0);
    for (int status = TMQ_ERR_INTERNAL; status <= TMQ_NO_CURSOR; status++) CHECK(!strstr(tmq_status_text(status), "unknown"));
    CHECK(strstr(tmq_status_text(12345), "unknown"));
}

static void options(void) {
    tmq_engine *engine;
    tmq_batch *batch;
    size_t replayed, tries = 0;
    tmq_options small = {.size = sizeof small, .max_message = 3, .max_name = 2, .tick_ns = 1000, .max_age_ms = TMQ_NO_REPLAY};
    struct { tmq_options known; uint64_t newer; } future = {{.size = sizeof future}, 0};
    tmq_options older = {.size = offsetof(tmq_options, max_message), .max_message = 1}, unsized = {0};

    OK(tmq_engine_new(&small, &engine));
    CHECK(push(engine, "a", "123") % 1000 == 0);
    FAILS(tmq_push(engine, "a", "1234", 4, NULL), TMQ_ERR_TOO_LARGE, "max-message allows 3");
    FAILS(tmq_push(engine, "abc", "", 0, NULL), TMQ_ERR_TOO_LARGE, "max-name allows 2");
    FAILS(tmq_push(engine, "a", "", SIZE_MAX, NULL), TMQ_ERR_TOO_LARGE, "length");
    do {
        const tmq_status status = tmq_poll(engine, "a", TMQ_OLDEST, 0, 1, &batch);
        replayed = batch->count;
        CHECK(status == (replayed ? TMQ_OK : TMQ_GAP));
        tmq_batch_free(batch);
    } while (replayed > 0 && ++tries < 1000);
    CHECK(replayed == 0);
    tmq_engine_free(engine);

    OK(tmq_engine_new(&older, &engine));
    push(engine, "a", "the field past its size is not read");
    tmq_engine_free(engine);
    OK(tmq_engine_new(&future.known, &engine));
    tmq_engine_free(engine);
    future.newer = 1;
    FAILS(tmq_engine_new(&future.known, &engine), TMQ_ERR_INVALID, "this version");
    FAILS(tmq_engine_new(&unsized, &engine), TMQ_ERR_INVALID, "sizeof(tmq_options)");
    small.max_memory = 1;
    FAILS(tmq_engine_new(&small, &engine), TMQ_ERR_INVALID, "max-memory");
    CHECK(engine == NULL);
}

static void pushes_and_polls(void) {
    tmq_engine *engine = new_engine();
    tmq_bytes three[] = {{"1", 1}, {NULL, 0}, {"3", 1}};
    tmq_batch *first, *second, *stale, *empty;
    uint64_t start, last;

    OK(tmq_now(engine, "a", &start));
    OK(tmq_push_batch(engine, "a", three, 3, &last));
    OK(tmq_poll(engine, "a", start, 2, 0, &first));
    OK(tmq_poll(engine, "a", first->cursor, 0, TMQ_FOREVER, &second));
    OK(tmq_poll(engine, "a", second->cursor, 0, 5, &empty));
    CHECK(tmq_poll(engine, "a", 1, 0, 0, &stale) == TMQ_GAP);
    tmq_engine_free(engine);

    CHECK(first->count == 2 && says(&first->messages[0], "1") && says(&first->messages[1], ""));
    CHECK(second->count == 1 && says(second->messages, "3") && second->cursor == last && second->messages->timestamp == last);
    CHECK(strcmp(second->messages->channel, "a") == 0 && second->messages->pattern == NULL);
    CHECK(empty->count == 0 && empty->missed == 0 && empty->cursor > last);
    CHECK(stale->missed == TMQ_UNKNOWN && stale->count == 3);
    tmq_batch_free(first), tmq_batch_free(second), tmq_batch_free(stale), tmq_batch_free(empty);
}

static void add_up(void *total, const tmq_channel_info *channel) {
    CHECK(channel->name_len == 3 && memcmp(channel->name, "a\0b", 4) == 0 && channel->bytes > 0);
    ((uint64_t *)total)[channel->kind == TMQ_SHARD_CHANNEL] += channel->messages;
}

static void handles_and_figures(void) {
    tmq_engine *engine = new_engine();
    tmq_channel *channel, *shard;
    tmq_subscription *subscription;
    tmq_batch *batch;
    tmq_bytes one = {"2", 1};
    tmq_stats stats = {.size = sizeof stats}, older = {.size = offsetof(tmq_stats, pushed), .pushed = 77};
    uint64_t start, totals[2] = {0, 0};
    size_t count;

    OK(tmq_channel_open(engine, TMQ_CHANNEL, "a\0b", 3, &channel));
    OK(tmq_channel_open(engine, TMQ_SHARD_CHANNEL, "a\0b", 3, &shard));
    OK(tmq_channel_now(channel, &start));
    OK(tmq_channel_push_marked(channel, 7, "1", 1, NULL));
    OK(tmq_channel_push_batch(channel, &one, 1, NULL));
    OK(tmq_channel_push(shard, "s", 1, NULL));
    OK(tmq_psubscribe(engine, "a*", TMQ_NOW, ignore, NULL, &subscription));
    CHECK(tmq_channel_subscriber_count(channel, &count) == TMQ_OK && count == 1);
    CHECK(tmq_channel_subscriber_count(shard, &count) == TMQ_OK && count == 0);
    CHECK(tmq_subscriber_count(engine, "another", &count) == TMQ_OK && count == 1);
    OK(tmq_engine_channels(engine, add_up, totals));
    CHECK(totals[0] == 2 && totals[1] == 1);
    OK(tmq_engine_stats(engine, &stats));
    OK(tmq_engine_stats(engine, &older));
    CHECK(stats.size == sizeof stats && stats.channels == 2 && stats.patterns == 1 && stats.pushed == 3);
    CHECK(older.messages == 3 && older.pushed == 77);
    OK(tmq_engine_set_max_age(engine, 3600000));

    tmq_engine_free(engine);
    OK(tmq_channel_poll(channel, start, 0, 0, &batch));
    CHECK(batch->count == 2 && batch->messages[0].mark == 7 && batch->messages[1].mark == 0 && batch->messages->channel_len == 3);
    tmq_batch_free(batch);
    tmq_unsubscribe(subscription), tmq_channel_free(channel), tmq_channel_free(shard);
}

#define REFUSES_NULL(call) FAILS(call, TMQ_ERR_INVALID, "is NULL")

static void nulls_and_bad_kinds(void) {
    tmq_engine *engine = new_engine();
    tmq_channel *channel;
    tmq_subscription *subscription;
    tmq_reader *reader;
    tmq_server *server;
    tmq_batch *batch;
    tmq_message message, *kept;
    tmq_bytes hole = {NULL, 1};
    const char *no_flag = NULL;
    uint64_t cursor;
    size_t count;

    REFUSES_NULL(tmq_engine_new(NULL, NULL));
    REFUSES_NULL(tmq_engine_stats(engine, NULL));
    REFUSES_NULL(tmq_engine_channels(engine, NULL, NULL));
    REFUSES_NULL(tmq_engine_set_max_age(NULL, 1));
    REFUSES_NULL(tmq_push(NULL, "a", "", 0, NULL));
    REFUSES_NULL(tmq_push(engine, NULL, "", 0, NULL));
    REFUSES_NULL(tmq_push(engine, "a", NULL, 1, NULL));
    REFUSES_NULL(tmq_push_batch(engine, "a", NULL, 1, NULL));
    REFUSES_NULL(tmq_push_batch(engine, "a", &hole, 1, NULL));
    REFUSES_NULL(tmq_now(engine, "a", NULL));
    REFUSES_NULL(tmq_poll(engine, "a", 0, 0, 0, NULL));
    REFUSES_NULL(tmq_engine_cursor(engine, NULL));
    REFUSES_NULL(tmq_ppoll(engine, NULL, 0, 0, 0, &batch));
    REFUSES_NULL(tmq_poll_topic(engine, TMQ_PATTERN, NULL, 1, 0, 0, 0, &batch));
    REFUSES_NULL(tmq_poll(NULL, "a", 0, 0, 0, &batch));
    REFUSES_NULL(tmq_subscriber_count(engine, NULL, &count));
    REFUSES_NULL(tmq_subscribe(engine, "a", 0, NULL, NULL, &subscription));
    REFUSES_NULL(tmq_subscribe(engine, "a", 0, ignore, NULL, NULL));
    REFUSES_NULL(tmq_psubscribe(engine, NULL, 0, ignore, NULL, &subscription));
    REFUSES_NULL(tmq_subscribe_once(NULL, "a", 0, ignore, NULL, &subscription));
    REFUSES_NULL(tmq_subscribe_with(engine, NULL, &subscription));
    REFUSES_NULL(tmq_channel_open(engine, TMQ_CHANNEL, NULL, 1, &channel));
    REFUSES_NULL(tmq_channel_push(NULL, "", 0, NULL));
    REFUSES_NULL(tmq_channel_now(NULL, &cursor));
    REFUSES_NULL(tmq_message_keep(NULL, &kept));
    REFUSES_NULL(tmq_reader_new(NULL, &reader));
    REFUSES_NULL(tmq_reader_try_recv(NULL, &message));
    REFUSES_NULL(tmq_server_start(engine, 1, NULL, &server));
    REFUSES_NULL(tmq_server_start(engine, 1, &no_flag, &server));
    REFUSES_NULL(tmq_server_port(NULL, NULL));
    CHECK(!batch && !subscription && !channel && !kept && !reader && !server);

    OK(tmq_reader_new(engine, &reader));
    REFUSES_NULL(tmq_reader_try_recv(reader, NULL));
    REFUSES_NULL(tmq_reader_recv_batch(reader, 0, &message, 1, NULL));
    REFUSES_NULL(tmq_reader_subscribe(reader, NULL, 0));
    REFUSES_NULL(tmq_reader_cursor(reader, NULL));
    REFUSES_NULL(tmq_reader_recv_until(reader, 0, NULL, 1, &count));
    REFUSES_NULL(tmq_reader_fd(reader, NULL));
    FAILS(tmq_reader_recv_batch(reader, 0, &message, 0, &count), TMQ_ERR_INVALID, "capacity");
    FAILS(tmq_reader_add(reader, 99, "a", 1, 0), TMQ_ERR_INVALID, "99 is not");
    FAILS(tmq_channel_open(engine, TMQ_PATTERN, "a", 1, &channel), TMQ_ERR_INVALID, "not a pattern");
    tmq_reader_free(reader);
    tmq_engine_free(engine);

    tmq_engine_free(NULL), tmq_channel_free(NULL), tmq_unsubscribe(NULL), tmq_batch_free(NULL), tmq_message_free(NULL);
    tmq_reader_close(NULL), tmq_reader_free(NULL), tmq_server_stop(NULL), tmq_log_error(NULL);
}

int main(void) {
    versions_and_texts();
    options();
    pushes_and_polls();
    handles_and_figures();
    nulls_and_bad_kinds();
    return 0;
}
