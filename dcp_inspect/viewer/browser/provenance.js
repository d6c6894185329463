// The words for who writes a shard. Only of a checkpoint on disk can it be said that a rank wrote one.

/**
 * @typedef {"written" | "in memory" | "edited" | "simulated"} Provenance
 * @typedef {object} Wording
 * @property {string} wrote
 * @property {string} wasWritten
 * @property {string} writtenBy
 * @property {string} holdsReplica
 * @property {string} heldReplica
 * @property {string} heldUnsaved
 * @property {string} replicaOn
 * @property {string} [noFile] Why a shard has no file.
 * @property {string} [note] Stands in for what the layout's note says about ranks that wrote.
 */

/** @type {Wording} */
const OF_THE_PAST = {
  wrote: "wrote",
  wasWritten: "was written",
  writtenBy: "written by",
  holdsReplica: "presumably holds",
  heldReplica: "presumably held",
  heldUnsaved: "presumably held but not saved",
  replicaOn: "presumed on",
};

/** @type {Wording} */
const OF_A_PLAN = {
  wrote: "would write",
  wasWritten: "would be written",
  writtenBy: "would be written by",
  holdsReplica: "would hold",
  heldReplica: "would hold",
  heldUnsaved: "held but not saved",
  replicaOn: "also on",
};

/** @type {Record<Provenance, Wording>} */
const WORDINGS = {
  written: OF_THE_PAST,
  "in memory": {
    ...OF_A_PLAN,
    noFile: "none: this is a state dict",
    note: "No rank has written this. These are the shards that a save or an export would write.",
  },
  edited: {
    ...OF_A_PLAN,
    noFile: "none until it is exported",
    note: "No rank has written this. These are the shards that an export would write, each as the part of a rank.",
  },
  simulated: {
    ...OF_A_PLAN,
    noFile: "none: the job is only simulated",
    note: "No rank has written this. These are the shards that the simulated job would write.",
  },
};

/** @param {Provenance} provenance */
export function wordingFor(provenance) {
  return WORDINGS[provenance];
}
