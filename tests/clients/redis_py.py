import sys

import redis


def receive(pubsub):
    message = pubsub.get_message(timeout=30)
    return message["type"], message["channel"], message["data"]


for protocol in (2, 3):
    client = redis.Redis(host="127.0.0.1", port=int(sys.argv[1]), protocol=protocol, db=3, client_name="tests")
    channel = f"room.{protocol}".encode()
    with client.pubsub() as pubsub:
        pubsub.subscribe(channel)
        pubsub.psubscribe(channel + b"*")
        pubsub.ssubscribe(channel)
        assert [receive(pubsub)[0] for _ in range(3)] == ["subscribe", "psubscribe", "ssubscribe"]
        assert client.pubsub_numsub(channel) == [(channel, 1)]
        assert channel in client.pubsub_channels("room.*")
        assert channel in client.pubsub_shardchannels()

        pipeline = client.pipeline()
        for n in range(1000):
            pipeline.publish(channel, b"\x00\xff%d" % n)
        assert pipeline.spublish(channel, "shard").execute() == [2] * 1000 + [1]
        for n in range(1000):
            for kind in ("message", "pmessage"):
                assert receive(pubsub) == (kind, channel, b"\x00\xff%d" % n)
        assert receive(pubsub) == ("smessage", channel, b"shard")

    assert client.ping()
    assert client.info()["tmq_pushed"] >= 1001
    assert any(each["name"] == "tests" and each["db"] == "3" for each in client.client_list())
    assert client.client_info()["lib-name"].startswith("redis-py")
    assert client.config_get("databases") == {"databases": "16"}
    try:
        client.get("key")
        sys.exit("GET did not fail")
    except redis.ResponseError as error:
        assert "unknown command" in str(error)
