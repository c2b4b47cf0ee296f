#define _POSIX_C_SOURCE 200809L
#include "check.h"
#include <pthread.h>
#include <semaphore.h>
#include <time.h>

typedef struct {
    char seen[64];
    int gaps, destroyed;
    tmq_subscription *own;
} State;

static void record(void *user, const tmq_message *message) {
    State *state = user;
    CHECK(!state->destroyed);
    strncat(state->seen, message->missed ? "!" : message->data, message->missed ? 1 : message->len);
}

static void count_gap(void *user, const tmq_message *gap) { ((State *)user)->gaps += gap->missed == TMQ_UNKNOWN; }
static void destroy(void *user) { ((State *)user)->destroyed++; }

static void record_and_leave(void *user, const tmq_message *message) {
    tmq_unsubscribe(((State *)user)->own);
    record(user, message);
}

static void count_warning(void *count, uint32_t level, const char *line) {
    CHECK(level == TMQ_LOG_WARNING && strstr(line, "\"a\\n\" has missed messages"));
    ++*(int *)count;
}

static tmq_subscribe_options on_a(State *state, tmq_callback callback) {
    tmq_subscribe_options options = {.size = sizeof options, .name = "a", .name_len = 1, .on_message = callback, .destroy = destroy, .user = state};
    return options;
}

static void gaps(void) {
    tmq_engine *engine = new_engine();
    State plain = {0}, handled = {0};
    tmq_subscribe_options options = on_a(&handled, record);
    int warnings = 0;

    tmq_set_log_callback(count_warning, &warnings);
    push(engine, "a\n", "1"), push(engine, "a", "1");
    OK(tmq_subscribe(engine, "a\n", 1, record, &plain, &plain.own));
    options.since = 1, options.on_gap = count_gap;
    OK(tmq_subscribe_with(engine, &options, &handled.own));
    tmq_set_log_callback(NULL, NULL);
    CHECK(strcmp(plain.seen, "!1") == 0 && strcmp(handled.seen, "1") == 0 && handled.gaps == 1 && warnings == 1);
    tmq_engine_free(engine);
    tmq_unsubscribe(plain.own), tmq_unsubscribe(handled.own);
    CHECK(handled.destroyed == 1);
}

static void patterns_and_one_shots(void) {
    tmq_engine *engine = new_engine();
    State pattern = {0}, waiting = {0}, replayed = {0}, cancelled = {0};
    tmq_subscribe_options options = on_a(&waiting, record);

    options.once = 1;
    OK(tmq_subscribe_with(engine, &options, &waiting.own));
    OK(tmq_psubscribe(engine, "[ab]", TMQ_NOW, record, &pattern, &pattern.own));
    OK(tmq_subscribe_once(engine, "a", TMQ_NOW, record, &cancelled, &cancelled.own));
    tmq_unsubscribe(cancelled.own);
    push(engine, "a", "1"), push(engine, "b", "2"), push(engine, "c", "3"), push(engine, "a", "4");
    OK(tmq_subscribe_once(engine, "a", TMQ_OLDEST, record, &replayed, &replayed.own));
    CHECK(strcmp(pattern.seen, "124") == 0 && strcmp(waiting.seen, "1") == 0 && strcmp(replayed.seen, "1") == 0 && !*cancelled.seen);
    tmq_unsubscribe(pattern.own), tmq_unsubscribe(waiting.own), tmq_unsubscribe(replayed.own);
    CHECK(waiting.destroyed == 1);
    tmq_engine_free(engine);
}

static void leaving_from_inside(void) {
    for (int variant = 0; variant < 4; variant++) {
        tmq_engine *engine = new_engine();
        State state = {0};
        tmq_subscribe_options options = on_a(&state, record_and_leave);
        options.kind = variant == 1 ? TMQ_PATTERN : TMQ_CHANNEL;
        if (variant == 2) options.once = 1, options.since = 1, options.on_gap = record_and_leave;
        if (variant == 3) options.since = TMQ_NOW;
        push(engine, "a", "1"), push(engine, "a", "2");
        OK(tmq_subscribe_with(engine, &options, &state.own));
        push(engine, "a", "3"), push(engine, "a", "4");
        CHECK(state.destroyed == 1 && state.seen[0] == "11!3"[variant] && state.seen[1] == 0);
        tmq_engine_free(engine);
    }
}

static void a_failure_destroys_too(void) {
    tmq_engine *engine = new_engine();
    State state = {0};
    tmq_subscribe_options options = on_a(&state, record);
    char long_name[5000] = {0};

    CHECK(tmq_subscribe_with(NULL, &options, &state.own) < 0 && state.destroyed == 1);
    CHECK(tmq_subscribe_with(engine, &options, NULL) < 0 && state.destroyed == 2);
    options.kind = 99;
    CHECK(tmq_subscribe_with(engine, &options, &state.own) < 0 && state.destroyed == 3);
    options.kind = TMQ_CHANNEL, options.name = long_name, options.name_len = sizeof long_name;
    CHECK(tmq_subscribe_with(engine, &options, &state.own) == TMQ_ERR_TOO_LARGE && state.destroyed == 4 && !state.own);
    tmq_engine_free(engine);
}

static sem_t entered;

static void dawdle(void *user, const tmq_message *message) {
    sem_post(&entered);
    nanosleep(&(struct timespec){0, 100000000}, NULL);
    record(user, message);
}

static void *push_one(void *engine) { return push(engine, "a", "1"), NULL; }

static void unsubscribe_waits_for_the_callback(void) {
    tmq_engine *engine = new_engine();
    State state = {0};
    tmq_subscribe_options options = on_a(&state, dawdle);
    pthread_t pusher;

    sem_init(&entered, 0, 0);
    OK(tmq_subscribe_with(engine, &options, &state.own));
    pthread_create(&pusher, NULL, push_one, engine);
    sem_wait(&entered);
    tmq_unsubscribe(state.own);
    CHECK(strcmp(state.seen, "1") == 0 && state.destroyed == 1);
    pthread_join(pusher, NULL);
    tmq_engine_free(engine);
}

int main(void) {
    gaps();
    patterns_and_one_shots();
    leaving_from_inside();
    a_failure_destroys_too();
    unsubscribe_waits_for_the_callback();
    return 0;
}
