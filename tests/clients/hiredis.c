#undef NDEBUG
#include <assert.h>
#include <hiredis/hiredis.h>
#include <stdlib.h>
#include <string.h>

static redisReply *next(redisContext *from) {
    void *reply;
    assert(redisGetReply(from, &reply) == REDIS_OK);
    return reply;
}

int main(int argc, char **argv) {
    assert(argc == 2);
    redisContext *subscriber = redisConnect("127.0.0.1", atoi(argv[1])), *publisher = redisConnect("127.0.0.1", atoi(argv[1]));
    redisReply *reply = redisCommand(subscriber, "SUBSCRIBE numbers");
    assert(reply && reply->elements == 3 && reply->element[2]->integer == 1);
    for (int n = 0; n < 10000; n++) redisAppendCommand(publisher, "PUBLISH numbers %b", &n, sizeof n);
    for (int n = 0; n < 10000; n++) {
        assert(next(publisher)->integer == 1);
        reply = next(subscriber);
        assert(reply->element[2]->len == sizeof n && memcmp(reply->element[2]->str, &n, sizeof n) == 0);
    }
    reply = redisCommand(publisher, "TMQ.POLL numbers 0 COUNT 3");
    assert(reply->element[1]->integer == 0 && reply->element[2]->elements == 3);
    return 0;
}
