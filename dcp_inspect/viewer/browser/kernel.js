// @ts-nocheck
// Talk to the Python side of a widget; see widget.py.

import { html, notice, update } from "./dom.js";
import { button } from "./inputs.js";

const PATIENCE_MS = 400;
const GONE = "This widget no longer hears from its kernel, as after a restart or a very slow page load. Run the cell again.";

export async function unpacked(bytes) {
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

/** Keeps what a packed trait holds until the trait changes. */
export function packedTrait(model, name) {
  let [bytes, value] = [null, null];
  return () => {
    if (model.get(name) !== bytes) value = unpacked((bytes = model.get(name)));
    return value;
  };
}

/** Calls back when the kernel ends, where the front end tells. Returns how to stop watching. */
function onKernelEnd(model, ended) {
  const kernel = model.widget_manager?.kernel;
  const onStatus = (_, status) => ["restarting", "autorestarting", "dead"].includes(status) && ended();
  const slots = [[kernel?.statusChanged, onStatus], [kernel?.disposed, ended]];
  for (const [signal, slot] of slots) signal?.connect(slot);
  return () => slots.forEach(([signal, slot]) => signal?.disconnect(slot));
}

/** `follow()` draws the state of `traits`. `status` tells of refusals, slow answers and the kernel's end. */
export function kernelLink(model, traits, follow) {
  const status = html("div", { class: "dv-status", role: "status" });
  const waiting = new Map();
  let [calm, isGone] = [null, false];

  function tell() {
    const refusal = model.get("_refusal");
    const slow = [...waiting.values()].find((request) => request.isSlow && request.waitingFor);
    const dismiss = button("×", () => ask("dismiss"), { class: "dv-dismiss", "aria-label": "Dismiss" });
    if (isGone) update(status, notice("error", GONE));
    else update(status, refusal && notice("error", dismiss, refusal), slow && notice("info", slow.waitingFor));
  }

  async function onAnswer({ id, ...answer }) {
    const request = waiting.get(id);
    if (!waiting.delete(id)) return;
    request.resolve(answer);
    const burst = calm;
    burst.allDone &&= answer.done;
    if (waiting.size) return tell();
    calm = null;
    await new Promise((resolve) => setTimeout(resolve)); // state is applied later than messages
    await onState();
    burst.resolve(burst.allDone);
  }

  async function onState() {
    tell();
    // State that arrives before the last answer is older than what the user has done since.
    if (!waiting.size) await follow();
  }

  function ended() {
    isGone = true;
    for (const id of [...waiting.keys()]) onAnswer({ id, done: false });
    tell();
  }

  function send(request) {
    // A kernel that does not know the widget goes idle without an answer. It looks the same
    // where anywidget drops every message, because this script took too long to load.
    const unanswered = () => waiting.has(request.id) && ended();
    const onStatus = ({ content }) => content.execution_state === "idle" && setTimeout(unanswered, 5 * PATIENCE_MS);
    try {
      model.send(request, { iopub: { status: onStatus } });
    } catch {
      ended();
    }
  }

  /** Gives {done, result} once nothing is awaited any more, and what is in effect has been drawn. */
  async function ask(action, details = {}, waitingFor = "Waiting for the kernel…") {
    const [id, request] = [Math.random(), { waitingFor, ...deferred() }];
    const burst = (calm ??= { allDone: true, ...deferred() });
    waiting.set(id, request);
    setTimeout(() => waiting.has(id) && ((request.isSlow = true), tell()), PATIENCE_MS);
    if (isGone) ended();
    else send({ id, action, details });
    await burst.promise;
    return request.promise;
  }

  const events = [["msg:custom", onAnswer], ...[...traits, "_refusal"].map((name) => [`change:${name}`, onState])];
  for (const [event, listener] of events) model.on(event, listener);
  const stopWatching = onKernelEnd(model, ended);
  tell();
  return {
    ask,
    status,
    /** Whether all that is awaited now was done, and nothing refused. */
    settled: async () => (await calm?.promise) ?? true,
    close() {
      stopWatching();
      for (const [event, listener] of events) model.off(event, listener);
    },
  };
}

function deferred() {
  let resolve = null;
  const promise = new Promise((fulfil) => (resolve = fulfil));
  return { promise, resolve };
}
