// The target selector, which is shown only for a model with several targets.

import { getElement } from "./dom.js";

const targetSelect = getElement("target");

/** The selection is kept if the new version has that target. */
export function renderTargetSelect(model) {
  const selectedLabel = targetSelect.value;
  // The primary target comes first, even if another label is an integer, which objects list first.
  const labels = new Set(model.targets ? [model.label, ...Object.keys(model.targets)] : []);
  targetSelect.replaceChildren(...[...labels].map((label) => new Option(label, label, false, label === selectedLabel)));
  targetSelect.hidden = !labels.size;
}

/** Returns the selected target's entry, or `fallback` if `valuesByLabel` is undefined. */
export function selectTargetValue(valuesByLabel, fallback) {
  if (!valuesByLabel || targetSelect.hidden) return fallback;
  return Object.hasOwn(valuesByLabel, targetSelect.value) ? valuesByLabel[targetSelect.value] : undefined;
}
