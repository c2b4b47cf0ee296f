#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tmq.h>

#define CHECK(condition)                                                                                 \
    do {                                                                                                 \
        if (!(condition)) {                                                                              \
            fprintf(stderr, "%s:%d: %s (last error: %s)\n", __FILE__, __LINE__, #condition, tmq_last_error()); \
            exit(1);                                                                                     \
        }                                                                                                \
    } while (0)
#define OK(call) CHECK((call) == TMQ_OK)
#define FAILS(call, status, cause) CHECK((call) == (status) && strstr(tmq_last_error(), cause))

static inline bool says(const tmq_message *message, const char *text) {
    return !message->missed && message->len == strlen(text) && memcmp(message->data, text, message->len) == 0;
}

static inline tmq_engine *new_engine(void) {
    tmq_engine *engine;
    OK(tmq_engine_new(NULL, &engine));
    return engine;
}

static inline uint64_t push(tmq_engine *engine, const char *channel, const char *text) {
    uint64_t timestamp;
    OK(tmq_push(engine, channel, text, strlen(text), &timestamp));
    return timestamp;
}
