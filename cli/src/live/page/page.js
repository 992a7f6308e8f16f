// The page shows the server's status, which every tab gets, and sends what the user does as commands.

import { reconnect, send, watch } from "./connection.js";
import { Controls, make } from "./controls.js";
import { Input } from "./input.js";
import { Screen } from "./screen.js";

const element = (id) => document.getElementById(id);
function show(id, text) {
  if (element(id).textContent !== text) element(id).textContent = text;
}

// With no frame for this long, the page says that it is waiting.
const STALL = 3000;
const RATE_WINDOW = 3000;

let status = null;
// The facts of the frame on the screen.
let shown = null;
// The time and the bytes of each recent frame.
let arrivals = [];
// This tab's latest change, until a frame has it.
let awaited = null;
let changeDelay = null;
// This tab's latest change, until the stream refuses it. The status may tell of that after a frame has passed it.
let latestChange = null;
// Set while this tab's own choice of input is on its way.
let isChoosingInput = false;

const screen = new Screen(element("screen"), { onShown, onDecoderFault: reconnect });
const input = new Input(element("preview"));
const controls = new Controls(element("controls"), (name, value) => actOnLatest(name, { do: "set", name, value }));

const clock = (frame) => `${(frame / status.fps).toFixed(1)} s`;
const seconds = (milliseconds) => `${(milliseconds / 1000).toFixed(2)} s`;

// Runs something that the user asked for, and shows why if it fails.
async function attempt(work) {
  show("problem", "");
  try {
    await work();
  } catch (error) {
    show("problem", error.message);
  }
}

async function command(fields) {
  const time = performance.now();
  const length = [...(fields.prompt ?? "")].length;
  if (length > status?.longest_prompt) throw new Error(`the prompt has ${length} characters, and the most is ${status.longest_prompt}`);
  const reply = await send(fields);
  if (reply.change !== null) awaited = latestChange = { playback: reply.playback, change: reply.change, time };
  return reply;
}

const act = (fields) => attempt(() => command(fields));

// A slider has one command on its way at a time, and then sends its latest value.
const unsent = new Map();
async function actOnLatest(name, fields) {
  const isSending = unsent.has(name);
  unsent.set(name, fields);
  if (isSending) return;
  for (let sent = null; sent !== unsent.get(name); ) await act((sent = unsent.get(name)));
  unsent.delete(name);
}

// [0, 1, 2, 7] reads "0–2, 7".
function ranges(unsorted) {
  const numbers = unsorted.toSorted((a, b) => a - b);
  const starts = numbers.filter((number) => !numbers.includes(number - 1));
  const ends = numbers.filter((number) => !numbers.includes(number + 1));
  return starts.map((start, index) => (start === ends[index] ? start : `${start}–${ends[index]}`)).join(", ");
}

function onShown(frame) {
  shown = { ...frame, time: performance.now() };
  if (awaited?.playback === frame.playback && frame.change >= awaited.change) [changeDelay, awaited] = [shown.time - awaited.time, null];
  // A tab that feeds the stream knows when it captured a frame. Another knows only when that reached the server.
  shown.inputDelay = input.isOn && frame.captured ? shown.time - frame.captured : frame.input_delay * 1000;
  showPlayback();
}

function showPlayback() {
  const isCurrent = shown?.playback === status.playback;
  const isStalled = !isCurrent || performance.now() - shown.time > STALL;
  const waitsForInput = status.input && !input.isOn ? "Waiting for the input of another tab…" : "Waiting for the next frames…";
  const notice = !status.playback ? "Give a prompt to start." : isStalled ? waitsForInput : "";
  show("notice", status.problem ? `${status.problem}. Give a prompt to start again.` : notice);

  const prompt = status.prompts.findLast(([change]) => change <= (isCurrent ? shown.change : 0));
  if (prompt || !status.playback) show("showing", prompt?.[1] ?? "");
  element("showing").title = element("showing").textContent;
  show("time", isCurrent ? clock(shown.index) : "");
  const ofChange = awaited ? "a change is on its way" : changeDelay && `${seconds(changeDelay)} from your last change to the screen`;
  const ofInput = isCurrent && shown.inputDelay > 0 && `${seconds(shown.inputDelay)} from the input`;
  show("delay", [ofInput, ofChange].filter(Boolean).join("\n"));
}

function showSpeed() {
  arrivals = arrivals.filter(({ time }) => time > performance.now() - RATE_WINDOW);
  if (!status.player) return show("speed", "");
  const span = arrivals.length > 1 ? (arrivals.at(-1).time - arrivals[0].time) / 1000 : Infinity;
  const megabits = arrivals.slice(1).reduce((sum, { bytes }) => sum + bytes * 8e-6, 0) / span;
  const { late_frames, dropped_frames, dropped_inputs } = status.player;
  const counts = `${late_frames} late, ${dropped_frames} dropped` + (status.input ? `, ${dropped_inputs} of the input dropped` : "");
  const codec = { h264: " of H.264", jpeg: " of JPEG" }[arrivals.at(-1)?.codec] ?? "";
  const rate = Math.max(arrivals.length - 1, 0) / span;
  show("speed", `${rate.toFixed(1)} of ${status.fps} frames a second, ${megabits.toFixed(1)} Mbit/s${codec}; ${counts}`);
}

function momentRow({ id, frame, prompt }) {
  const button = (text, fields) =>
    // The second click of a double click would land on the row that has moved up.
    make("button", { onclick: (event) => event.detail < 2 && act(fields) }, text);
  const caption = make("span", { className: "clamped", title: prompt ?? "" }, `${clock(frame)}: ${prompt ?? ""}`);
  return make("li", { id, tabIndex: -1 }, caption, button("Rewind", { do: "rewind", moment: id }), button("Forget", { do: "forget", moment: id }));
}

// Rows that stay are left alone, so that they keep the focus.
function listMoments() {
  const list = element("moments");
  for (const row of [...list.children].filter((row) => !status.moments.some(({ id }) => id === row.id))) {
    const heir = row.contains(document.activeElement) && (row.nextElementSibling ?? row.previousElementSibling ?? element("prompt"));
    row.remove();
    if (heir) heir.focus({ preventScroll: true });
  }
  list.append(...status.moments.filter(({ id }) => !element(id)).map(momentRow));
}

function showInput() {
  const [inputs, menu] = [status.inputs ?? [], element("input")];
  element("sources").hidden = !inputs.length;
  if ([...menu.options].map(({ value }) => value).join() !== inputs.join()) {
    menu.replaceChildren(...inputs.map((value) => make("option", { value }, `As ${value}`)));
  }
  menu.hidden = inputs.length < 2;
  if (status.input && !isChoosingInput) menu.value = status.input;
  element("use-nothing").hidden = !status.input;
  if (status.feeder !== input.id && !isChoosingInput) input.close();
}

function onStatus(latest) {
  status = latest;
  for (const [id, isOffered] of Object.entries(status.can)) element(id).hidden = !isOffered;
  const refusal = status.player?.refusals.find(({ change }) => latestChange?.playback === status.playback && change === latestChange.change);
  if (refusal) show("problem", refusal.message);
  if (refusal || status.problem) awaited = latestChange = null;
  if (!unsent.size) {
    controls.update(status.controls);
    if (!element("blend").contains(document.activeElement)) {
      element("weight").value = status.blend?.[1] ?? 0;
      if (status.blend) element("second-prompt").value = status.blend[0];
    }
  }
  const warning = status.player?.warnings.at(-1) ?? "";
  element("warning").hidden = element("warning-title").hidden = !warning;
  show("warning", warning);
  const pinned = status.pinned?.length ? `; the shot pins ${ranges(status.pinned)}` : "";
  show("cache", status.cached?.length ? `latent frames ${ranges(status.cached)}${pinned}` : "");
  listMoments();
  showInput();
  showSpeed();
  showPlayback();
}

function onMessage(message) {
  if (message.status) return onStatus(message.status);
  arrivals.push({ time: performance.now(), bytes: message.data.length, codec: message.codec });
  screen.receive(message);
}

async function chooseInput(open) {
  isChoosingInput = true;
  await attempt(async () => {
    await open();
    input.startSending(await command({ do: "input", input: element("input").value, feeder: input.id }));
  });
  // A status from before the command may still be on its way.
  setTimeout(() => (isChoosingInput = false), 1000);
}

element("steering").onsubmit = (event) => {
  event.preventDefault();
  const prompt = element("prompt").value;
  attempt(async () => {
    await command({ do: "steer", prompt, cut: event.submitter === element("cut") });
    if (element("prompt").value === prompt) element("prompt").value = "";
  });
};
const blend = () => actOnLatest("blend", { do: "blend", prompt: element("second-prompt").value, weight: element("weight").valueAsNumber });
element("weight").oninput = blend;
element("second-prompt").onchange = () => element("weight").valueAsNumber > 0 && blend();
element("save").onclick = () => act({ do: "save", playback: shown?.playback ?? "", frame: shown?.index ?? 0 });
element("record").onclick = () =>
  attempt(() => {
    screen.toggleRecording();
    show("record", screen.isRecording ? "Stop and download" : "Record");
  });
element("use-camera").onclick = () => chooseInput(() => input.openCamera());
element("use-file").onclick = () => element("file").click();
element("file").onchange = ({ target }) => {
  const [file] = target.files;
  target.value = "";
  if (file) chooseInput(() => input.openFile(file));
};
element("input").onchange = () => input.isOn && chooseInput(() => {});
element("use-nothing").onclick = () => {
  element("use-camera").focus();
  input.close();
  act({ do: "input", input: null, feeder: null });
};

await screen.chooseCodec();
watch({
  codec: () => screen.codec,
  // With no tab watching, the stream pauses.
  isWanted: () => !document.hidden || screen.isRecording,
  onMessage,
  onTrouble: (text) => {
    awaited = null;
    show("notice", text);
  },
});
