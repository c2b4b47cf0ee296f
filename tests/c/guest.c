/* The library leaves its host's signals alone, and is clear about fork. */
#define _POSIX_C_SOURCE 200809L
#include "check.h"
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static void count(void *calls, const tmq_message *message) { (void)message, ++*(int *)calls; }

static void in_the_child(tmq_engine *inherited, tmq_subscription *subscription, tmq_server *server) {
    tmq_engine *own;
    int calls = 0, ends[2];

    FAILS(tmq_push(inherited, "a", "", 0, NULL), TMQ_ERR_FORKED, "fork");
    tmq_server_stop(server), tmq_unsubscribe(subscription), tmq_engine_free(inherited);

    /* The warning about this gap goes to a standard error that nobody reads. */
    CHECK(pipe(ends) == 0 && dup2(ends[1], 2) == 2 && close(ends[0]) == 0);
    own = new_engine();
    OK(tmq_subscribe(own, "a", 1, count, &calls, &subscription));
    push(own, "a", "x");
    /* Nor does a full pipe hold up the caller. */
    CHECK(pipe(ends) == 0 && dup2(ends[1], 2) == 2);
    alarm(60);
    for (int n = 0; n < 100000; n++) tmq_log_error("more than a pipe holds");
    tmq_unsubscribe(subscription), tmq_engine_free(own);
    _exit(calls == 2 ? 0 : 1);
}

int main(void) {
    const char *flags[] = {"--listen", "127.0.0.1:0"};
    struct sigaction before[32], after;
    tmq_engine *engine;
    tmq_subscription *subscription;
    tmq_server *server;
    sigset_t term;
    int calls = 0, status, caught;

    signal(SIGPIPE, SIG_DFL);
    for (int number = 1; number < 32; number++) sigaction(number, NULL, &before[number]);
    engine = new_engine();
    OK(tmq_subscribe(engine, "a", TMQ_NOW, count, &calls, &subscription));
    OK(tmq_server_start(engine, 2, flags, &server));
    for (int number = 1; number < 32; number++) CHECK(sigaction(number, NULL, &after) == 0 && after.sa_handler == before[number].sa_handler);

    /* Blocked only now, after the library's threads began. If one of them took it, we would die. */
    sigemptyset(&term), sigaddset(&term, SIGTERM), pthread_sigmask(SIG_BLOCK, &term, NULL);
    kill(getpid(), SIGTERM);
    poll(NULL, 0, 50);
    CHECK(sigwait(&term, &caught) == 0 && caught == SIGTERM);

    if (fork() == 0) in_the_child(engine, subscription, server);
    CHECK(wait(&status) > 0 && status == 0);
    push(engine, "a", "x");
    CHECK(calls == 1);
    tmq_server_stop(server), tmq_unsubscribe(subscription), tmq_engine_free(engine);
    return 0;
}
