// The WebSocket client of a tmq server. It reconnects with back-off, and resumes each channel and pattern from its cursor.

/**
 * @typedef {object} Message
 * @property {string} channel
 * @property {string} cursor Keep it a string: it is too large for a number.
 * @property {string | Uint8Array} data Bytes, if the payload is not UTF-8.
 *
 * @typedef {object} Gap Messages are missing here, or may be.
 * @property {string} [channel]
 * @property {string} [pattern]
 * @property {number | null} missed How many, if that is known.
 *
 * @typedef {object} Handlers
 * @property {(message: Message) => void} onMessage
 * @property {(gap: Gap) => void} [onGap] Without it, a gap is reported as an uncaught error.
 * @property {(error: Error) => void} [onError] The server has refused the subscription, which has ended.
 *
 * @typedef {object} Options
 * @property {string | URL} [url] The server's `/ws`. By default, that of the server which this module came from.
 * @property {string | (() => string | Promise<string>)} [token] A function is asked before each attempt to connect.
 * @property {(connected: boolean) => void} [onStatus]
 *
 * @typedef {{ cursor: string, receivers: number }} Receipt
 * @typedef {{ channel: string } | { pattern: string }} Topic
 * @typedef {{ topic: Topic, handlers: Handlers, cursor?: string, request?: number, live?: boolean }} Subscription
 * @typedef {{ frame: string | Blob, sent: boolean, resolve: (receipt: Receipt) => void, reject: (error: Error) => void }} Publish
 */

const FIRST_PAUSE = 250;
const LONGEST_PAUSE = 15_000;
const FIRST_ANSWER_PAUSE = 1000;
const CONNECT_TIMEOUT = 20_000;
/** Characters of requests in one frame, well under the server's limit and its limit for clients without credentials. */
const LONG_LIST = 64_000;
const SHORT_LIST = 8000;
const TOO_BIG = 1009;
const UNAVAILABLE = 503;

/** @param {Topic} topic */
const keyOf = (topic) => ('pattern' in topic ? `p${topic.pattern}` : `c${topic.channel}`);

/** @param {unknown} error */
const report = (error) => queueMicrotask(() => { throw error; });

/** @param {string | ArrayBuffer} data */
function decode(data) {
  if (typeof data === 'string') return JSON.parse(data);
  const bytes = new Uint8Array(data);
  const end = bytes.indexOf(10);
  return { ...JSON.parse(new TextDecoder().decode(bytes.subarray(0, end))), data: bytes.subarray(end + 1) };
}

export class Client {
  #options;
  /** @type {WebSocket | undefined} */
  #socket;
  /** @type {Map<string, Subscription>} */
  #subscriptions = new Map();
  /** @type {Map<number, Publish>} */
  #publishes = new Map();
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #timer;
  #lastId = 0;
  #failures = 0;
  #heard = 0;
  /** How long the server may be silent. It is known after the first heartbeat. */
  #patience = 0;
  /** When it last told the server that it is still there, and how soon it does so again. */
  #answered = 0;
  #answerPause = FIRST_ANSWER_PAUSE;
  #listLength = LONG_LIST;
  #closed = false;

  /** @param {Options} [options] */
  constructor(options = {}) {
    this.#options = options;
    void this.#connect();
  }

  /**
   * Follows a channel, from now or from the cursor `since`. `'0'` means all that is kept.
   * @param {string} channel
   * @param {Handlers & { since?: string }} handlers
   * @returns {() => void} Ends the subscription.
   */
  subscribe(channel, handlers) {
    return this.#add({ topic: { channel }, handlers, cursor: handlers.since });
  }

  /**
   * Follows every channel that matches a glob, from now or from the cursor `since`. `'0'` means all that is kept.
   * @param {string} pattern
   * @param {Handlers & { since?: string }} handlers
   * @returns {() => void} Ends the subscription.
   */
  psubscribe(pattern, handlers) {
    return this.#add({ topic: { pattern }, handlers, cursor: handlers.since });
  }

  /**
   * Waits for a connection, and sends once. If that connection is lost first, it fails, though the message may be stored.
   * @param {string} channel
   * @param {string | BufferSource} data
   * @returns {Promise<Receipt>}
   */
  publish(channel, data) {
    return new Promise((resolve, reject) => {
      if (this.#closed) throw new Error('the client is closed');
      const request = { type: 'publish', id: ++this.#lastId, channel };
      const frame = typeof data === 'string' ? JSON.stringify({ ...request, data }) : new Blob([JSON.stringify(request), '\n', data]);
      const sent = this.#send(frame);
      this.#publishes.set(request.id, { frame, sent, resolve, reject });
    });
  }

  close() {
    this.#closed = true;
    this.#drop();
  }

  /** @param {Subscription} subscription */
  #add(subscription) {
    const key = keyOf(subscription.topic);
    if (this.#subscriptions.has(key)) throw new Error(`already subscribed to ${key.slice(1)}`);
    this.#subscriptions.set(key, subscription);
    this.#send(this.#request(subscription));
    return () => {
      if (this.#subscriptions.get(key) !== subscription) return;
      this.#subscriptions.delete(key);
      this.#send(JSON.stringify({ type: 'unsubscribe', ...subscription.topic }));
    };
  }

  /** @param {Subscription} subscription */
  #request(subscription) {
    subscription.request = ++this.#lastId;
    subscription.live = false;
    return JSON.stringify({ type: 'subscribe', id: subscription.request, ...subscription.topic, since: subscription.cursor });
  }

  /** @param {string | Blob} frame */
  #send(frame) {
    if (this.#socket?.readyState !== WebSocket.OPEN) return false;
    this.#socket.send(frame);
    return true;
  }

  async #connect() {
    try {
      const { url = new URL('ws', import.meta.url), token } = this.#options;
      const address = new URL(url, globalThis.location?.href);
      address.protocol = address.protocol.replace('http', 'ws');
      const secret = await (typeof token === 'function' ? token() : token);
      if (secret) address.searchParams.set('token', secret);
      if (this.#closed) return;
      const socket = (this.#socket = new WebSocket(address));
      socket.binaryType = 'arraybuffer';
      socket.onopen = () => this.#resume();
      socket.onmessage = ({ data }) => this.#receive(decode(data));
      socket.onclose = ({ code }) => {
        if (code === TOO_BIG) this.#listLength = SHORT_LIST;
        this.#drop();
      };
      this.#timer = setTimeout(() => this.#drop(), CONNECT_TIMEOUT);
    } catch (error) {
      report(error);
      this.#drop();
    }
  }

  #resume() {
    this.#heard = performance.now();
    this.#watch();
    this.#answer();
    // In lists, so that the subscriptions are replayed together, in their publishers' order.
    let list = '';
    for (const subscription of this.#subscriptions.values()) {
      list += `,${this.#request(subscription)}`;
      if (list.length > this.#listLength && this.#send(`[${list.slice(1)}]`)) list = '';
    }
    if (list) this.#send(`[${list.slice(1)}]`);
    for (const publish of this.#publishes.values()) publish.sent = this.#send(publish.frame);
    this.#options.onStatus?.(true);
  }

  /** Lets the server find, even through a proxy, that this client has vanished. */
  #answer() {
    this.#answered = performance.now();
    this.#send('{"type":"heartbeat"}');
  }

  /** A connection can die without closing. */
  #watch() {
    clearTimeout(this.#timer);
    const left = this.#heard + (this.#patience || 4 * CONNECT_TIMEOUT) - performance.now();
    if (left > 0) this.#timer = setTimeout(() => this.#watch(), left);
    else this.#drop();
  }

  #drop() {
    const socket = this.#socket;
    this.#socket = undefined;
    if (socket) socket.onopen = socket.onmessage = socket.onclose = null;
    socket?.close();
    clearTimeout(this.#timer);
    for (const [id, { sent, reject }] of this.#publishes) {
      if (!sent && !this.#closed) continue;
      this.#publishes.delete(id);
      reject(new Error(sent ? 'the connection was lost; the message may have been stored' : 'the client is closed'));
    }
    if (!this.#closed) {
      // At random, so that a restarted server does not meet all of its clients at once.
      const pause = Math.min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** this.#failures++) * (0.5 + Math.random() / 2);
      this.#timer = setTimeout(() => this.#connect(), pause);
    }
    this.#options.onStatus?.(false);
  }

  /** @param {any} event */
  #receive(event) {
    this.#heard = performance.now();
    // On a slow link a heartbeat comes late, behind many messages.
    if (event.type === 'heartbeat' || this.#heard - this.#answered > this.#answerPause) this.#answer();
    if (event.type === 'error') return this.#refused(event);
    this.#failures = 0;
    if (event.type === 'heartbeat') return this.#freshen(event);
    if (event.type === 'published') {
      this.#publishes.get(event.id)?.resolve({ cursor: event.cursor, receivers: event.receivers });
      return void this.#publishes.delete(event.id);
    }
    const subscription = this.#subscriptions.get(keyOf(event));
    if (!subscription) return;
    if (event.type === 'subscribed' && event.id === subscription.request) {
      Object.assign(subscription, { live: true, cursor: event.cursor });
    } else if (subscription.live && (event.type === 'message' || event.type === 'gap')) {
      subscription.cursor = event.cursor;
      if (event.type === 'gap') this.#tellGap(subscription, event);
      else subscription.handlers.onMessage(event);
    }
  }

  /** @param {Subscription} subscription @param {Gap} gap */
  #tellGap({ handlers }, gap) {
    if (handlers.onGap) handlers.onGap(gap);
    else report(new Error(`messages on ${gap.channel ?? gap.pattern} may have been lost`));
  }

  /**
   * `cursor` holds for every confirmed subscription. It is absent while the connection is behind.
   * @param {{ interval: number, cursor?: string, cursors: Record<string, string> }} heartbeat
   */
  #freshen({ interval, cursor, cursors }) {
    this.#patience = 2000 * interval + 5000;
    this.#answerPause = 1000 * interval;
    this.#watch();
    for (const subscription of this.#subscriptions.values()) {
      const { topic, live } = subscription;
      const own = 'channel' in topic && Object.hasOwn(cursors, topic.channel) ? cursors[topic.channel] : undefined;
      if (live) subscription.cursor = cursor ?? own ?? subscription.cursor;
    }
  }

  /** @param {{ id?: number, status: number, error: string }} refusal */
  #refused({ id, status, error: text }) {
    const error = Object.assign(new Error(text), { status });
    if (id === undefined) return report(error);
    this.#publishes.get(id)?.reject(error);
    if (this.#publishes.delete(id)) return;
    for (const [key, { request, handlers }] of this.#subscriptions) {
      if (request !== id) continue;
      if (status === UNAVAILABLE) return this.#drop();
      this.#subscriptions.delete(key);
      (handlers.onError ?? report)(error);
    }
  }
}
