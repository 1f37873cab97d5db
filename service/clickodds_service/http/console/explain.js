// The request form and the explanation of its prediction.

import { fetchJson } from "./api.js";
import { createBar, createElement, getElement } from "./dom.js";
import { formatFixedPercent, formatPercent, formatSigned } from "./format.js";
import { selectTargetValue } from "./target.js";

let model;
let inputs = new Map();
let latestRequestId = 0;

/** Edited values are kept when the version changes, and reset when the model changes. */
export function renderForm(nextModel) {
  const previousInputs = model?.name === nextModel.name ? inputs : new Map();
  const example = new Map(Object.entries(nextModel.example.fields));
  const columns = [...nextModel.fields.map((field) => field.source ?? field.name), ...example.keys()];
  model = nextModel;
  inputs = new Map(
    columns.map((column) => {
      const input = createElement("input");
      input.defaultValue = String(example.get(column) ?? "");
      const previous = previousInputs.get(column);
      if (previous && previous.value !== previous.defaultValue) input.value = previous.value;
      input.spellcheck = false;
      return [column, input];
    }),
  );
  const labels = [...inputs].map(([name, input]) => createElement("label", createElement("span", name), input));
  getElement("inputs").replaceChildren(...labels);
  updateExplanation();
}

async function updateExplanation() {
  const requestId = ++latestRequestId;
  const fields = Object.fromEntries([...inputs].map(([name, input]) => [name, input.value]));
  const elements = await fetchJson(`v1/models/${model.name}/explain`, { fields }).then(buildExplanation, buildError);
  if (requestId === latestRequestId) getElement("explanation").replaceChildren(...elements);
}

function buildError(error) {
  const hint = "This explanation includes a user's history. Enter the admin token under Versions.";
  return [error.cause === 401 ? createElement("p.muted", hint) : createElement("p.error", error.message)];
}

function buildExplanation(explanation) {
  const { version, attention } = explanation;
  const probability = selectTargetValue(explanation.targets, explanation.probability);
  const baseline = selectTargetValue(explanation.baselines, explanation.baseline);
  const contributions = explanation.contributions.map((entry) => ({
    ...entry,
    contribution: selectTargetValue(entry.targets, entry.contribution),
  }));
  const getMagnitude = (entry) => Math.abs(entry.contribution);
  const maxMagnitude = Math.max(...contributions.map(getMagnitude)) || 1;
  const rows = contributions
    .toSorted((left, right) => getMagnitude(right) - getMagnitude(left))
    .map((entry) => {
      const sign = entry.contribution < 0 ? "negative" : "positive";
      const bar = createBar(`i.${sign}`, "width", getMagnitude(entry) / maxMagnitude / 2);
      return buildBarRow(entry.field, buildValueDetails(entry), bar, formatSigned(entry.contribution));
    });
  const prediction = createElement(
    "p.prediction",
    createElement("strong", formatPercent(probability)),
    createElement("span.muted", `from a baseline of ${formatPercent(baseline)}, where every value is unseen`),
  );
  prediction.title = `Version ${version}`;
  return [prediction, createElement("div.bars.contributions", ...rows), ...buildAttention(attention)];
}

function buildValueDetails({ status, value, derived, items }) {
  const badge = status !== "known" && createElement(`span.badge.${status}`, status);
  if (!items.length) return [badge, derived && derived !== value ? `${derived} ← ${value}` : value];
  return [badge, ...items.map((item) => createElement(item.unseen ? "s.item" : "span.item", item.value))];
}

function buildAttention(events) {
  if (!events?.length) return [];
  const maxWeight = Math.max(...events.map((event) => event.weight)) || 1;
  const rows = events.map(({ item, weight, ...rest }) => {
    const details = Object.values(rest).flat().toReversed(); // Feedback flags, then the timestamp.
    const bar = createBar("i", "width", weight / maxWeight);
    return buildBarRow(String(item), [details.join(", ")], bar, formatFixedPercent(weight));
  });
  return [createElement("h3", "Attention on the user's history"), createElement("div.bars.attention", ...rows)];
}

function buildBarRow(name, details, bar, formattedValue) {
  const labels = [createElement("span", name), createElement("span.muted", ...details)];
  for (const label of labels) label.title = label.textContent; // The text may be truncated.
  return createElement("div", ...labels, createElement("span.track", bar), createElement("span.number", formattedValue));
}

getElement("request").addEventListener("submit", (event) => {
  event.preventDefault();
  if (model) updateExplanation();
});
for (const id of ["token", "target"]) getElement(id).addEventListener("change", () => model && updateExplanation());
// The browser resets the inputs after dispatching this event.
getElement("request").addEventListener("reset", () => model && setTimeout(updateExplanation));
