/* Loads the library, uses it on a thread that outlives dlclose, and closes it with an engine running. */
#define _POSIX_C_SOURCE 200809L
#undef NDEBUG
#include <assert.h>
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <tmq.h>

static void *use_and_close(void *leave_running) {
    tmq_status (*engine_new)(const tmq_options *, tmq_engine **);
    tmq_status (*push)(const tmq_engine *, const char *, const void *, size_t, uint64_t *);
    void (*engine_free)(tmq_engine *);
    tmq_options brief = {.size = sizeof brief, .max_age_ms = 1};
    tmq_engine *engine;
    void *library = dlopen("libtmq.so", RTLD_NOW | RTLD_LOCAL);

    assert(library);
    *(void **)&engine_new = dlsym(library, "tmq_engine_new");
    *(void **)&push = dlsym(library, "tmq_push");
    *(void **)&engine_free = dlsym(library, "tmq_engine_free");
    assert(engine_new(&brief, &engine) == TMQ_OK && push(engine, "a", "x", 1, NULL) == TMQ_OK);
    if (!leave_running) engine_free(engine);
    assert(dlclose(library) == 0);
    return NULL;
}

int main(void) {
    for (int round = 0; round < 20; round++) {
        pthread_t thread;
        assert(pthread_create(&thread, NULL, use_and_close, round == 10 ? &round : NULL) == 0);
        assert(pthread_join(thread, NULL) == 0);
    }
    /* Long enough for the engine that was left running to wake and expire its message. */
    poll(NULL, 0, 800);
    return 0;
}
