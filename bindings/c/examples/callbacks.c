/* Catches up from a timestamp, then goes on live. Prints "two" and "three". */
#include <stdio.h>
#include <tmq.h>

static void on_message(void *user, const tmq_message *m) {
    (void)user;
    if (m->missed) fprintf(stderr, "messages on %s were lost\n", m->channel);
    else printf("%.*s\n", (int)m->len, (const char *)m->data);
}

int main(void) {
    tmq_engine *engine;
    tmq_subscription *sub;
    uint64_t first;
    if (tmq_engine_new(NULL, &engine) != TMQ_OK) return 1;
    tmq_push(engine, "news", "one", 3, &first);
    tmq_push(engine, "news", "two", 3, NULL);
    tmq_subscribe(engine, "news", first, on_message, NULL, &sub);
    tmq_push(engine, "news", "three", 5, NULL);
    tmq_unsubscribe(sub);
    tmq_engine_free(engine);
    return 0;
}
