// The resume test, which any client can be put through.
//
// A relay cuts the client's link in each way that has lost messages, while publishing goes on. History
// keeps everything, so each message must come once, whole and in order, and nothing else may come.
// At last the server is replaced, and then a gap must come.

import assert from 'node:assert/strict';
import { connect } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { proxy } from '../proxies.js';
import { Relay } from '../relay.js';
import { eventually, serve } from '../stage.js';

/**
 * What a client has seen. `ready` says that it has subscribed. With several channels, `data` may be the event's object.
 * @typedef {{ ready: true } | { data: string } | { gap: string } | { error: string }} Report
 *
 * Starts a client that follows these channels from now on, at the server with this URL.
 * @typedef {(url: string, channels: string[], report: (seen: Report) => void) => void} Follow
 */

const [IN_A_LINE, LINE_END, DATA_END] = ['^', '|', '$'];
/** So many take several pages of a replay. */
const REPLAYED = 400;
const PUBLISHING_INTERVAL = 50;
/** A browser repeats a failed request at once, before its page hears of it. */
const OUTAGE = 300;

/** @param {number} number */
const payload = (number) => `${number} ${IN_A_LINE}€ ${'x'.repeat(700)}${LINE_END}\nthe end of ${number}${DATA_END}`;

/**
 * A server, the proxy in front of it if there is one, and a publisher.
 * @param {string | undefined} behind
 * @param {string[]} flags
 */
async function startServer(behind, flags) {
  const server = await serve('--listen=0', '--threads=1', '--heartbeat=1s', '--max-age=1h', ...flags);
  const front = behind ? await proxy(behind, server.port) : undefined;
  const publisher = connect(Number(/redis:\/\/[\d.]+:(\d+)/.exec(server.line)?.[1]), '127.0.0.1').setNoDelay().resume();
  return {
    port: (front ?? server).port,
    /** @param {string} channel @param {string} data */
    publish: (channel, data) => publisher.write(`*3\r\n$7\r\nPUBLISH\r\n$1\r\n${channel}\r\n$${Buffer.byteLength(data)}\r\n${data}\r\n`),
    stop: () => [publisher.destroy(), front?.stop(), server.stop()],
  };
}

/** What each channel's subscriber has yet to see, in order. */
class Ledger {
  isReady = false;
  /** @type {unknown} The first thing that was wrong. */
  #failure;
  /** @type {Map<string, string[]>} */
  #due;
  #last = -1;

  /** @param {string[]} channels */
  constructor(channels) {
    this.#due = new Map(channels.map((channel) => [channel, []]));
  }

  /** @param {string} channel @param {string} data */
  expect(channel, data) {
    this.#due.get(channel)?.push(data);
  }

  /** @param {Report} report */
  see(report) {
    try {
      if ('ready' in report) this.isReady = true;
      else if ('error' in report) assert.fail(report.error);
      else if ('gap' in report) assert.equal('gap', this.#due.get(report.gap)?.shift());
      else this.#seeMessage(this.#due.size > 1 && report.data.startsWith('{') ? JSON.parse(report.data).data : report.data);
    } catch (error) {
      this.#failure ??= error;
    }
  }

  /** @param {string} data */
  #seeMessage(data) {
    const number = parseInt(data);
    assert.equal(data, [...this.#due.values()][number % this.#due.size]?.shift());
    assert(number > this.#last, `${number} came after ${this.#last}`);
    this.#last = number;
  }

  /** Throws if anything has been wrong. @param {boolean} condition */
  holds(condition) {
    if (this.#failure) throw this.#failure;
    return condition;
  }

  /** @param {number} number */
  hasSeen(number) {
    return this.holds(this.#last >= number);
  }
}

/**
 * @param {Follow} follow
 * @param {{ channels?: string[], behind?: string, flags?: string[], givesUp?: boolean }} options
 *   A client that `givesUp` when it cannot connect is spared the outage.
 */
export async function trial(follow, { channels = ['a'], behind, flags = [], givesUp = false }) {
  let server = await startServer(behind, flags);
  const [relay, ledger] = [await Relay.to(server.port), new Ledger(channels)];
  let [published, step, isQuiet] = [0, 'subscribing', true];

  const publish = (count = 1) => {
    for (const end = published + count; published < end; published++) {
      ledger.expect(channels[published % channels.length], payload(published));
      server.publish(channels[published % channels.length], payload(published));
    }
  };
  const catchUp = (last = published - 1) => eventually(`message ${last} comes`, () => ledger.hasSeen(last));
  /** Publishes while the link is cut, and after it is restored. */
  const recover = async () => {
    publish(2);
    isQuiet = false;
    relay.restore(server.port);
    await catchUp(published + 1);
  };
  /** @param {Promise<void>} cut */
  const reach = (cut, isReached = false) => {
    void cut.then(() => (isReached = true));
    return eventually('the cut is reached', () => ledger.holds(isReached));
  };
  const fallQuiet = () => {
    isQuiet = true;
    return catchUp();
  };

  const publishing = setInterval(() => isQuiet || publish(), PUBLISHING_INTERVAL);
  try {
    follow(relay.url, channels, (report) => ledger.see(report));
    await eventually('it is ready', () => ledger.holds(ledger.isReady));

    step = 'a cut before the first message';
    relay.cut('reset');
    await recover();

    step = 'a cut between messages';
    await fallQuiet();
    relay.cut('close');
    await recover();

    for (const [where, how, mark, extra] of /** @type {const} */ ([
      ['in a character', 'reset', IN_A_LINE, 1],
      ['in a line', 'close', IN_A_LINE, 20],
      ['between two lines', 'reset', LINE_END, 1],
      ['between the data and the end of its event', 'reset', DATA_END, 10],
    ])) {
      step = `a ${how} ${where}`;
      await reach(relay.cutAfter(how, mark, { extra }));
      await recover();
    }

    step = 'a cut during a replay';
    relay.cut('reset');
    publish(REPLAYED);
    const cut = relay.cutAfter('reset', IN_A_LINE, { count: REPLAYED / 4 });
    relay.restore(server.port);
    await reach(cut);
    await recover();

    step = 'a cut after a quiet spell';
    await fallQuiet();
    const heartbeats = relay.heartbeats + 2;
    await eventually('heartbeats come', () => relay.heartbeats >= heartbeats);
    relay.cut('reset');
    await recover();

    if (!givesUp) {
      step = 'an outage';
      relay.cut('reset');
      relay.refuse();
      await eventually('it tries to connect', () => relay.refusals > 0);
      await sleep(OUTAGE);
      await recover();
    }

    step = 'a restart';
    await fallQuiet();
    relay.cut('close');
    server.stop();
    server = await startServer(behind, flags);
    channels.forEach((channel) => ledger.expect(channel, 'gap'));
    await recover();
    await fallQuiet();
  } catch (error) {
    throw new Error(`${step}: ${error instanceof Error ? error.message : error}`, { cause: error });
  } finally {
    clearInterval(publishing);
    relay.cut('reset');
    server.stop();
  }
}
