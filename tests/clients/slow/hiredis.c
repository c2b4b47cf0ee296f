/* A hiredis subscriber, for tests/server/loss_notice.rs. It ends with its connection, as hiredis does not reconnect.
 *
 * Usage: hiredis PORT sync|async 2|3 channel|pattern. RESP3 needs hiredis 1.0 or later. */

#include <hiredis/async.h>
#include <hiredis/hiredis.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void handle(const redisReply *reply) {
    if (reply->type == REDIS_REPLY_ERROR) {
        printf("error %s\n", reply->str);
    } else if (reply->elements >= 3) {
        const char *kind = reply->element[0]->str, *payload = reply->element[reply->elements - 1]->str;
        if (!strcmp(kind, "subscribe") || !strcmp(kind, "psubscribe")) puts("subscribed");
        else if (strcmp(kind, "message") && strcmp(kind, "pmessage")) printf("notice %s\n", kind);
        else if (!strcmp(payload, "end")) exit(0);
        else printf("message %d\n", atoi(payload));
    }
}

static void read_blocking(int port, int is_resp3, const char *subscribe) {
    redisContext *context = redisConnect("127.0.0.1", port);
#if HIREDIS_MAJOR >= 1
    redisSetPushCallback(context, NULL);
#endif
    if (is_resp3) freeReplyObject(redisCommand(context, "HELLO 3"));
    redisAppendCommand(context, subscribe);
    for (void *reply; redisGetReply(context, &reply) == REDIS_OK; freeReplyObject(reply)) handle(reply);
    printf("closed %s\n", context->errstr);
    redisFree(context);
}

static void on_reply(redisAsyncContext *context, void *reply, void *unused) {
    (void)context, (void)unused;
    if (reply) handle(reply);
}

static void on_disconnect(const redisAsyncContext *context, int status) {
    (void)status;
    printf("closed %s\n", context->errstr);
    exit(0);
}

static void read_with_callbacks(int port, int is_resp3, const char *subscribe) {
    redisAsyncContext *context = redisAsyncConnect("127.0.0.1", port);
    redisAsyncSetDisconnectCallback(context, on_disconnect);
    if (is_resp3) redisAsyncCommand(context, NULL, NULL, "HELLO 3");
    redisAsyncCommand(context, on_reply, NULL, subscribe);
    struct pollfd socket = {.fd = context->c.fd, .events = POLLOUT};
    poll(&socket, 1, -1);
    redisAsyncHandleWrite(context);
    for (socket.events = POLLIN;;) {
        if (poll(&socket, 1, -1) > 0) redisAsyncHandleRead(context);
    }
}

int main(int argc, char **argv) {
    if (argc != 5) return 2;
    setvbuf(stdout, NULL, _IOLBF, 0);
    const char *subscribe = strcmp(argv[4], "pattern") ? "SUBSCRIBE news" : "PSUBSCRIBE news*";
    (strcmp(argv[2], "async") ? read_blocking : read_with_callbacks)(atoi(argv[1]), atoi(argv[3]) == 3, subscribe);
    return 0;
}
