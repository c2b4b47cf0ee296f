/* A worker thread reports its progress, and the main thread hears of it in an epoll loop. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <tmq.h>
#include <unistd.h>

static void *work(void *engine) {
    tmq_push(engine, "job.progress", "half", 4, NULL);
    tmq_push(engine, "job.progress", "nearly", 6, NULL);
    tmq_push(engine, "job.done", "ok", 2, NULL);
    return NULL;
}

int main(void) {
    tmq_engine *engine;
    tmq_reader *reader;
    pthread_t worker;
    struct epoll_event event = {.events = EPOLLIN};
    int fd, loop = epoll_create1(0), done = 0;

    if (tmq_engine_new(NULL, &engine) || tmq_reader_new(engine, &reader) ||
        tmq_reader_psubscribe(reader, "job.*", TMQ_NOW) || tmq_reader_fd(reader, &fd)) {
        fprintf(stderr, "%s\n", tmq_last_error());
        return 1;
    }
    if (epoll_ctl(loop, EPOLL_CTL_ADD, fd, &event) || pthread_create(&worker, NULL, work, engine)) return 1;

    while (!done && epoll_wait(loop, &event, 1, -1) == 1) {
        tmq_message batch[64];
        size_t count;
        if (tmq_reader_recv_batch(reader, 0, batch, 64, &count) == TMQ_GAP) {
            fprintf(stderr, "messages were lost\n");
            continue;
        }
        for (const tmq_message *m = batch; m < batch + count; m++) {
            printf("%s: %.*s\n", m->channel, (int)m->len, (const char *)m->data);
            done = strcmp(m->channel, "job.done") == 0;
        }
    }

    pthread_join(worker, NULL);
    close(loop);
    tmq_reader_free(reader);
    tmq_engine_free(engine);
    return 0;
}
