// Requests to rillet, and the endless response that brings frames and the status. It reconnects by itself.

const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));
const NO_ANSWER = "rillet does not answer";
// The server sends the status twice a second.
const SILENCE = 3000;
const RETRY = 500;

// With this key the page works out the address of rillet's next run. address.rs explains it.
let key = null;
// Aborts every request in progress.
let session = new AbortController();

async function request(path, options = {}) {
  const response = await fetch(path, { signal: session.signal, ...options }).catch(() => {
    throw new Error(NO_ANSWER);
  });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response;
}

export const upload = (path, parts) => request(path, { method: "POST", body: new Blob(parts) });

// Commands go one at a time, so that they are obeyed in order.
let lastCommand = Promise.resolve();
export function send(command) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(command) };
  const sent = lastCommand.then(() => request("command", options)).then((response) => response.json());
  lastCommand = sent.catch(() => {});
  return sent;
}

async function findNewAddress() {
  const nonce = await (await request("/nonce")).text();
  const hash = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(`${key}:${nonce}`));
  const secret = [...new Uint8Array(hash, 0, 16)].map((byte) => byte.toString(16).padStart(2, "0")).join("");
  history.replaceState(null, "", `/${secret}/`);
}

// Each message is two lengths, JSON and bytes.
async function* messages(body) {
  const reader = body.getReader();
  let buffer = new Uint8Array(0);
  for (let chunk; (chunk = (await reader.read()).value); ) {
    const joined = new Uint8Array(buffer.length + chunk.length);
    joined.set(buffer);
    joined.set(chunk, buffer.length);
    buffer = joined;
    while (buffer.length >= 8) {
      const lengths = new DataView(buffer.buffer, buffer.byteOffset);
      const middle = 8 + lengths.getUint32(0, true);
      const end = middle + lengths.getUint32(4, true);
      if (buffer.length < end) break;
      yield { ...JSON.parse(new TextDecoder().decode(buffer.subarray(8, middle))), data: buffer.subarray(middle, end) };
      buffer = buffer.subarray(end);
    }
  }
}

let isDeliberate = false;
// Drops the connection, for a new one that starts with a keyframe.
export function reconnect() {
  isDeliberate = true;
  watching.abort();
}

let watching = new AbortController();
// Never returns. `isWanted` says whether to be connected, and `onTrouble` hears why the page is not.
export async function watch({ codec, isWanted, onMessage, onTrouble }) {
  for (; ; await pause(RETRY)) {
    if (!isWanted()) continue;
    let watchdog;
    const hear = () => {
      clearTimeout(watchdog);
      watchdog = setTimeout(() => session.abort(), SILENCE);
    };
    try {
      hear();
      [watching, isDeliberate] = [new AbortController(), false];
      key = await (await request("key")).text();
      const response = await request(`watch/${codec()}`, { signal: AbortSignal.any([session.signal, watching.signal]) });
      for await (const message of messages(response.body)) {
        hear();
        onMessage(message);
        if (!isWanted()) reconnect();
      }
      throw new Error(NO_ANSWER);
    } catch (error) {
      if (!isDeliberate) onTrouble(`${error.status ? error.message : NO_ANSWER}. Trying again…`);
      if (error.status === 403 && key) await findNewAddress().catch(() => {});
    } finally {
      clearTimeout(watchdog);
      watching.abort();
      if (session.signal.aborted) session = new AbortController();
    }
  }
}
