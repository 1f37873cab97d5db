// The version table, with reload and rollback actions.

import { fetchJson } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { formatMetric } from "./format.js";
import { selectTargetValue } from "./target.js";

let renderedJson;

export function renderVersions(summaries) {
  // A version with one target has no metrics for a secondary target.
  const isPrimarySelected = getElement("target").selectedIndex <= 0;
  const versions = summaries.map(({ metrics, targets, ...summary }) => ({
    ...summary,
    metrics: selectTargetValue(targets, isPrimarySelected ? metrics : {}) ?? {},
  }));
  // Render only on a change, because replacing the rows removes the focus from a button.
  if (JSON.stringify(versions) === renderedJson) return;
  renderedJson = JSON.stringify(versions);
  const rows = versions.map(({ version, roles, model, metrics }) => {
    const button = model && !roles.includes("live") && createElement("button.small", "Make live");
    if (button) button.onclick = () => runAdminAction("reload", `Make ${version} live`, { version });
    const badges = roles.map((role) => createElement(`span.badge.${role}`, role));
    return createElement(
      "tr",
      createElement("td", createElement("code", version)),
      model ? createElement("td", model) : createElement("td.error", "corrupt"),
      createElement("td.number", formatMetric(metrics.auc)),
      createElement("td.number", formatMetric(metrics.log_loss)),
      createElement("td.number", ...badges, button),
    );
  });
  getElement("versions").replaceChildren(...rows);
}

function showResult(textContent, className) {
  Object.assign(getElement("action-result"), { textContent, className });
}

async function runAdminAction(action, description, parameters = {}) {
  const model = getElement("model").value;
  if (!getElement("token").value.trim()) {
    getElement("token").focus();
    return showResult("Enter the admin token first.", "error");
  }
  if (!confirm(`${description} for ${model}, on every replica?`)) return;
  showResult("Waiting for every worker…", "muted");
  try {
    const { version } = await fetchJson(`admin/${action}`, { model, ...parameters });
    showResult(`Version ${version} of ${model} is live.`, "success");
  } catch (error) {
    showResult(error.message, "error");
  }
}

getElement("reload").onclick = () => runAdminAction("reload", "Make the newest version live");
getElement("rollback").onclick = () => runAdminAction("rollback", "Roll back to the previous version");
