"""A redis-py subscriber, for tests/server/loss_notice.rs. It catches no exceptions.

Usage: redis_py.py PORT listen|get_message|thread|asyncio 2|3 channel|pattern [opt-in]
"""

import asyncio
import sys
import threading
from typing import Any

import redis
import redis.asyncio

port, style, protocol, kind = int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4]
opts_in = "opt-in" in sys.argv
ended = threading.Event()


def handle(message: dict[str, Any] | None) -> None:
    if message is None:
        return
    if message["type"] in ("subscribe", "psubscribe"):
        print("subscribed", flush=True)
    elif message["type"] not in ("message", "pmessage") or message["channel"] == b"__tmq__:gap":
        print("notice", message["type"], message["channel"], message["data"], flush=True)
    elif message["data"] == b"end":
        ended.set()
    else:
        print("message", int(message["data"]), flush=True)


def read() -> None:
    pubsub = redis.Redis(host="127.0.0.1", port=port, protocol=protocol).pubsub()
    subscribe, name = (pubsub.psubscribe, "news*") if kind == "pattern" else (pubsub.subscribe, "news")
    if opts_in:
        pubsub.subscribe(**{"__tmq__:gap": handle})
        pubsub.get_message(timeout=30)
    if style == "thread":
        subscribe(**{name: handle})
        handle(pubsub.get_message(timeout=30))
        thread = pubsub.run_in_thread(sleep_time=0.1, daemon=True)
        while not ended.wait(0.1):
            if not thread.is_alive():
                sys.exit("the thread has died")
        return
    subscribe(name)
    messages = pubsub.listen()
    while not ended.is_set():
        handle(next(messages) if style == "listen" else pubsub.get_message(timeout=0.1))


async def read_with_asyncio() -> None:
    async with redis.asyncio.Redis(host="127.0.0.1", port=port, protocol=protocol).pubsub() as pubsub:
        await (pubsub.psubscribe("news*") if kind == "pattern" else pubsub.subscribe("news"))
        async for message in pubsub.listen():
            handle(message)
            if ended.is_set():
                return


if style == "asyncio":
    asyncio.run(read_with_asyncio())
else:
    read()
