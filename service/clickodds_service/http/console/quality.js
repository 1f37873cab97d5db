// Live quality panels: metrics by version, and the calibration curve of the newest one.

import { createBar, createElement, getElement } from "./dom.js";
import { formatCompact, formatMetric, formatPercent } from "./format.js";

/** `join` is null until the model receives an outcome. */
export function renderQuality(join, target) {
  const summaries = (join?.quality ?? []).filter((summary) => summary.target === target);
  const rows = summaries.map((summary) => {
    const metrics = [summary.auc, summary.log_loss, summary.predicted_over_observed].map(formatMetric);
    const cells = [formatCompact(summary.rows), ...metrics].map((text) => createElement("td.number", text));
    return createElement("tr", createElement("td", summary.version), ...cells);
  });
  getElement("quality").replaceChildren(...rows);
  const counts = Object.entries({ ...join?.outcomes, waiting: join?.waiting_outcomes });
  getElement("outcome-counts").textContent = join
    ? `Outcomes: ${counts.map(([result, count]) => `${formatCompact(count)} ${result}`).join(", ")}.`
    : "No outcomes yet. Send them to /v1/outcomes.";
  renderCalibration(summaries[0]);
}

function renderCalibration(summary) {
  const chart = getElement("calibration");
  if (!summary) return chart.replaceChildren(createElement("p.muted", "No label window has closed recently."));
  const bins = summary.calibration;
  const maxRate = Math.max(...bins.flatMap((bin) => [bin.predicted, bin.observed])) || 1;
  const columns = bins.map(({ rows, predicted, observed }) => {
    const column = createElement(
      "div",
      createBar("i", "height", predicted / maxRate),
      createBar("i.observed", "height", observed / maxRate),
    );
    column.title = `${formatCompact(rows)} rows: predicted ${formatPercent(predicted)}, observed ${formatPercent(observed)}`;
    return column;
  });
  chart.replaceChildren(
    createElement("span", formatPercent(maxRate)),
    createElement("div.columns", ...columns),
    createElement("div.axis", createElement("span", "lowest scores"), createElement("span", summary.version), createElement("span", "highest scores")),
  );
}
