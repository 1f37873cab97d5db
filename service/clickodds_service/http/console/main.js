// Entry point: polls the service and renders each panel.

import { fetchJson } from "./api.js";
import { getElement } from "./dom.js";
import { renderForm } from "./explain.js";
import { renderQuality } from "./quality.js";
import { renderTargetSelect, selectTargetValue } from "./target.js";
import { POLL_INTERVAL_SECONDS, renderTraffic } from "./traffic.js";
import { renderVersions } from "./versions.js";

const modelSelect = getElement("model");
let renderedModel;

// A delta version has its origin's fields, so it must not reset the form.
const getOrigin = (version) => version.replace(/-d\d{9}-.*/, "");

async function refreshPage() {
  if (!modelSelect.length) {
    const models = await fetchJson("v1/models");
    if (!models.length) throw new Error("no model is loaded yet");
    modelSelect.replaceChildren(...models.map(({ name }) => new Option(name)));
  }
  const name = modelSelect.value;
  const overview = await fetchJson(`v1/models/${name}/overview`);
  const isUnchanged = renderedModel?.name === name && getOrigin(renderedModel.version) === getOrigin(overview.version);
  const model = isUnchanged ? renderedModel : await fetchJson(`v1/models/${name}`);
  if (name !== modelSelect.value) return; // The selection changed during the requests.
  if (!isUnchanged) {
    renderTargetSelect(model);
    renderForm(model);
  }
  renderedModel = model;
  renderVersions(overview.versions);
  const scores = selectTargetValue(overview.targets, overview.scores) ?? overview.scores;
  renderTraffic({ ...overview, scores }, selectTargetValue(model.targets, model).base_rate);
  renderQuality(overview.join, getElement("target").value || model.label);
  showStatus(`Serving ${model.model}, version ${overview.version}`, "success");
}

function showStatus(textContent, className) {
  const element = getElement("status");
  // Skip identical text, or a screen reader would announce it at every poll.
  if (element.textContent !== textContent) Object.assign(element, { textContent, className });
}

const pollService = () => refreshPage().catch((error) => showStatus(`Refresh failed: ${error.message}`, "error"));

modelSelect.addEventListener("change", pollService);
getElement("target").addEventListener("change", pollService);
for (;;) {
  if (!document.hidden) await pollService();
  await new Promise((resolve) => setTimeout(resolve, 1000 * POLL_INTERVAL_SECONDS));
}
