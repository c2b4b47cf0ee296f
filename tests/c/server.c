/* A C program pushes and redis-cli receives, and the reverse. */
#define _POSIX_C_SOURCE 200809L
#include "check.h"
#include <arpa/inet.h>
#include <poll.h>
#include <unistd.h>

static FILE *redis_cli(uint16_t port, const char *arguments) {
    char command[128];
    sprintf(command, "redis-cli -p %d %s 2>/dev/null", port, arguments);
    return popen(command, "r");
}

static void expect_line(FILE *from, const char *expected) {
    char line[64];
    CHECK(fgets(line, sizeof line, from) && strcmp(line, expected) == 0);
}

static void wait_for_subscribers(tmq_engine *engine, const char *channel, size_t expected) {
    size_t count;
    for (int tries = 0; tmq_subscriber_count(engine, channel, &count) != TMQ_OK || count != expected; tries++) {
        CHECK(tries < 60000);
        poll(NULL, 0, 1);
    }
}

/* SIGPIPE keeps its default here, so a careless write to a closed socket would end the test. */
static void a_subscriber_vanishes(tmq_engine *engine, uint16_t port) {
    static const char filler[50000];
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(fd, (struct sockaddr *)&address, sizeof address) == 0 && write(fd, "SUBSCRIBE big\r\n", 15) == 15);
    wait_for_subscribers(engine, "big", 1);
    for (int n = 0; n < 200; n++) {
        OK(tmq_push(engine, "big", filler, sizeof filler, NULL));
        if (n == 100) close(fd);
    }
    wait_for_subscribers(engine, "big", 0);
}

int main(void) {
    const char *flags[] = {"--listen", "127.0.0.1:0", "--threads=2", "--max-lag", "32mb"};
    const char *unknown[] = {"--lisen"}, *malformed[] = {"--max-lag", "lots"}, *of_the_engine[] = {"--max-age=1s"};
    char taken[32];
    tmq_engine *engine = new_engine();
    tmq_server *server, *second;
    tmq_batch *batch;
    uint16_t port;
    FILE *client;

    FAILS(tmq_server_start(engine, 1, unknown, &server), TMQ_ERR_INVALID, "--lisen");
    FAILS(tmq_server_start(engine, 2, malformed, &server), TMQ_ERR_INVALID, "expected a size");
    FAILS(tmq_server_start(engine, 1, of_the_engine, &server), TMQ_ERR_INVALID, "--max-age is a setting of the engine");
    OK(tmq_server_start(engine, 5, flags, &server));
    OK(tmq_server_port(server, &port));
    sprintf(taken, "127.0.0.1:%d", port);
    flags[1] = taken;
    FAILS(tmq_server_start(engine, 2, flags, &second), TMQ_ERR_SYSTEM, "--listen");

    client = redis_cli(port, "publish in hello");
    expect_line(client, "0\n");
    pclose(client);
    OK(tmq_poll(engine, "in", TMQ_OLDEST, 0, 0, &batch));
    CHECK(batch->count == 1 && says(batch->messages, "hello"));
    tmq_batch_free(batch);

    a_subscriber_vanishes(engine, port);

    client = redis_cli(port, "subscribe out");
    wait_for_subscribers(engine, "out", 1);
    push(engine, "out", "goodbye");
    tmq_engine_free(engine);
    tmq_server_stop(server);
    expect_line(client, "subscribe\n"), expect_line(client, "out\n"), expect_line(client, "1\n");
    expect_line(client, "message\n"), expect_line(client, "out\n"), expect_line(client, "goodbye\n");
    pclose(client);
    return 0;
}
