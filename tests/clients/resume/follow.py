"""Follows a stream with the library that is named, and prints a report for each event. None of them reconnects."""

import contextlib
import json
import sys
import time

import httpx
import requests
import sseclient


def parse(lines):
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields.setdefault(name, []).append(value)
        else:
            yield fields.get("event", ["message"])[-1], "\n".join(fields["data"]), fields["id"][-1]
            fields = {}


def by_requests(url, headers):
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        yield from parse(line.decode() for line in response.iter_lines())


def by_httpx(url, headers):
    with httpx.stream("GET", url, headers=headers, timeout=60) as response:
        yield from parse(response.iter_lines())


def by_sseclient(url, headers):
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        for event in sseclient.SSEClient(response).events():
            yield event.event, event.data, event.id


def follow(events, url):
    headers = {}
    while True:
        with contextlib.suppress(requests.RequestException, httpx.TransportError):
            for name, data, cursor in events(url, headers):
                headers["Last-Event-ID"] = cursor
                if name == "heartbeat":
                    report = {"ready": True}
                else:
                    report = {"gap": json.loads(data)["channel"]} if name == "gap" else {"data": data}
                print(json.dumps(report), flush=True)
        time.sleep(0.1)


follow({"requests": by_requests, "httpx": by_httpx, "sseclient-py": by_sseclient}[sys.argv[1]], sys.argv[2])
