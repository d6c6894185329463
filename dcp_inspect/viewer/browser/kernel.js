// Talk to the Python side of a widget; see widget.py.

const PATIENCE_MS = 400;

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

/** `say(tone, text)` tells of slow answers and errors, and `onChange` of new state. */
export function kernelLink(model, traits, { say, onChange }) {
  const waiting = new Map();
  let timer = null;

  function onMessage({ id, ...answer }) {
    const resolve = waiting.get(id);
    if (!waiting.delete(id)) return;
    if (!waiting.size) clearTimeout(timer);
    say("error", answer.refusal);
    resolve(answer);
    if (!waiting.size) onChange();
  }

  // State that arrives before the last answer is older than what the user has done since.
  const onState = () => waiting.size || onChange();

  function ask(action, details, waitingFor = "Waiting for the kernel…") {
    const id = Math.random();
    clearTimeout(timer);
    timer = setTimeout(() => say("info", waitingFor), PATIENCE_MS);
    return new Promise((resolve) => {
      waiting.set(id, resolve);
      model.send({ id, action, details });
    });
  }

  const events = [["msg:custom", onMessage], ...traits.map((name) => [`change:${name}`, onState])];
  for (const [event, listener] of events) model.on(event, listener);
  return { ask, close: () => events.forEach(([event, listener]) => model.off(event, listener)) };
}
