// Follows channels with an `EventSource`, or with any library that has its interface.

/** @param {string} url @param {string[]} channels */
export const eventsUrl = (url, channels) => `${url}/events?${channels.map((name) => `channel=${name}`).join('&')}`;

/**
 * @param {EventSource} source
 * @param {(seen: import('./trial.js').Report) => void} report
 */
export function watch(source, report) {
  source.addEventListener('heartbeat', () => report({ ready: true }));
  source.addEventListener('gap', ({ data }) => report({ gap: JSON.parse(data).channel }));
}

/**
 * @param {typeof EventSource} Source
 * @returns {import('./trial.js').Follow}
 */
export const followWith = (Source) => (url, channels, report) => {
  const source = new Source(eventsUrl(url, channels));
  source.onmessage = ({ data }) => report({ data });
  source.onerror = () => source.readyState === source.CLOSED && report({ error: 'it has given up' });
  watch(source, report);
};
