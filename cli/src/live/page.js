const element = (id) => document.getElementById(id);
const show = (id, text) => (element(id).textContent = text);
const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

// The frames still to show. A block is asked for only when this holds one or less.
let queue = [];
let fps = 24;
let playing = false;
let listedMoments = "";

const clock = (frames) => `${(frames / fps).toFixed(1)} s`;

// Commands go one at a time, so that their replies are in order.
let lastCommand = Promise.resolve();
function send(command) {
  const sent = lastCommand.then(() => exchange(command));
  lastCommand = sent.catch((error) => show("problem", error.message));
  return sent;
}

async function exchange(command) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(command) };
  const response = await fetch("command", request).catch(() => {
    throw new Error("rillet does not answer; start it again, and open the address that it prints");
  });
  if (!response.ok) throw new Error(await response.text());
  const reply = await response.blob();
  let end = 4 + new DataView(await reply.slice(0, 4).arrayBuffer()).getUint32(0, true);
  const facts = JSON.parse(await reply.slice(4, end).text());
  const frames = (facts.block?.sizes ?? []).map((size) => reply.slice(end, (end += size)));
  fps = facts.fps;
  for (const [id, isOffered] of Object.entries(facts.can)) element(id).hidden = !isOffered;
  playing = facts.stream !== null;
  // A block may be one that was made earlier, for another tab.
  if (!facts.block) listMoments(facts.moments);
  return { facts, frames };
}

function act(command, then = () => {}) {
  show("problem", "");
  send(command).then(then, () => {});
}

function listMoments(moments) {
  if (listedMoments === (listedMoments = JSON.stringify(moments))) return;
  const make = (tag, textContent, onclick) => Object.assign(document.createElement(tag), { textContent, onclick });
  const items = moments.map(({ id, frames, prompt }) => {
    const item = document.createElement("li");
    const dropQueue = () => (queue = []);
    item.append(
      make("span", `${clock(frames)}: ${prompt}`),
      make("button", "Rewind", () => act({ do: "rewind", moment: id }, dropQueue)),
      make("button", "Forget", () => act({ do: "forget", moment: id })),
    );
    return item;
  });
  element("moments").replaceChildren(...items);
}

// [0, 1, 2, 7] reads "0–2, 7".
function ranges(numbers) {
  const starts = numbers.filter((number) => !numbers.includes(number - 1));
  const ends = numbers.filter((number) => !numbers.includes(number + 1));
  return starts.map((start, index) => (start === ends[index] ? start : `${start}–${ends[index]}`)).join(", ");
}

function describe({ block, stream }) {
  const sorted = (numbers) => ranges((numbers ?? []).toSorted((a, b) => a - b));
  show("showing", stream.prompt);
  show("speed", `${(block.sizes.length / block.seconds).toFixed(1)} frames a second are made; it plays at ${fps}`);
  const pinned = stream.pinned?.length ? `; the shot pins ${sorted(stream.pinned)}` : "";
  show("cache", stream.cached ? `latent frames ${sorted(stream.cached)}${pinned}` : "not described");
}

async function fetchBlocks() {
  for (let seen = 0, length = 0; ; ) {
    if (!playing || queue.length > length) {
      await pause(10);
      continue;
    }
    try {
      const { facts, frames } = await send({ do: "block", seen });
      queue.push(...frames.map((jpeg, index) => ({ jpeg, number: facts.block.first + index, facts })));
      [seen, length] = [facts.block.number, frames.length];
    } catch {
      playing = false;
    }
  }
}

async function play() {
  const screen = element("screen");
  for (let due = 0; ; ) {
    // A hidden tab gets no animation frames, and so asks for no more blocks.
    const now = await new Promise(requestAnimationFrame);
    if (now < due || !queue.length) continue;
    due = Math.max(due, now - 1000 / fps) + 1000 / fps;
    const { jpeg, number, facts } = queue.shift();
    const frame = await createImageBitmap(jpeg);
    if (screen.width !== frame.width || screen.height !== frame.height) Object.assign(screen, { width: frame.width, height: frame.height });
    screen.getContext("2d").drawImage(frame, 0, 0);
    frame.close();
    show("time", clock(number));
    describe(facts);
  }
}

element("steering").onsubmit = (event) => {
  event.preventDefault();
  const prompt = element("prompt").value;
  act({ do: "steer", prompt, cut: event.submitter === element("cut") }, () => {
    if (element("prompt").value === prompt) element("prompt").value = "";
  });
};
element("save").onclick = () => act({ do: "save" });

act({ do: "status" }, () => playing && show("showing", "Making the first block…"));
fetchBlocks();
play();
