// Traffic panels: request rates from counter deltas, the score distribution, and input drift.

import { createBar, createElement, getElement } from "./dom.js";
import { formatCompact, formatFixedPercent, formatPercent } from "./format.js";

export const POLL_INTERVAL_SECONDS = 1;
const CHART_SAMPLE_COUNT = 60;
const WINDOW_SAMPLE_COUNT = 10;
const DRIFT_THRESHOLD = 0.1;

let samples = [];

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const computeRequestRate = (start, end) => (end.total - start.total) / (end.time - start.time);

export function renderTraffic(overview, baseRate) {
  const countRequests = (statusPrefix) =>
    sum(Object.entries(overview.requests).map(([status, count]) => (status.startsWith(statusPrefix) ? count : 0)));
  const current = {
    countersId: overview.counters,
    time: performance.now() / 1000,
    total: sum(Object.values(overview.requests)),
    clientErrors: countRequests("4"),
    serverErrors: countRequests("5"),
    latencyCounts: overview.seconds.counts,
  };
  if (current.countersId !== samples[0]?.countersId) samples = [];
  samples = [...samples.slice(-CHART_SAMPLE_COUNT), current];

  const start = samples.at(-WINDOW_SAMPLE_COUNT) ?? samples[0];
  const formatErrorRate = (key) => formatPercent((current[key] - start[key]) / (current.total - start.total));
  const latencyCounts = current.latencyCounts.map((count, index) => count - start.latencyCounts[index]);
  const formatLatency = (quantile) =>
    formatCompact(1000 * estimateQuantile(overview.seconds.edges, latencyCounts, quantile));
  const rowCount = sum(overview.scores.counts);
  const hasTraffic = current.total > start.total;
  getElement("request-rate").textContent = formatCompact(computeRequestRate(start, current));
  getElement("latency").textContent = hasTraffic ? `${formatLatency(0.5)} / ${formatLatency(0.99)} ms` : "–";
  getElement("errors").textContent = hasTraffic
    ? `${formatErrorRate("clientErrors")} / ${formatErrorRate("serverErrors")}`
    : "–";
  getElement("rows").textContent = formatCompact(rowCount);
  getElement("mean").textContent = `${formatPercent(overview.scores.sum / rowCount)} / ${formatPercent(baseRate)}`;
  renderRequestRates();
  renderScoreHistogram(overview.scores, rowCount);
  renderDrift(overview.fields);
}

/** Like Prometheus's histogram_quantile: linear within a bucket, and clamped to the last bound. */
function estimateQuantile(upperBounds, counts, quantile) {
  let remaining = quantile * sum(counts);
  for (const [index, upper] of upperBounds.entries()) {
    const lower = upperBounds[index - 1] ?? 0;
    if (remaining <= counts[index]) return lower + ((upper - lower) * remaining) / counts[index];
    remaining -= counts[index];
  }
  return upperBounds.at(-1);
}

function renderColumnChart(id, values, formatValue, labels, emptyMessage) {
  const maxValue = Math.max(0, ...values);
  if (!maxValue) return getElement(id).replaceChildren(createElement("p.muted", emptyMessage));
  const columns = values.map((value) => {
    const column = createElement("div", createBar("i", "height", value / maxValue));
    column.title = formatValue(value);
    return column;
  });
  getElement(id).replaceChildren(
    createElement("span", formatValue(maxValue)),
    createElement("div.columns", ...columns),
    createElement("div.axis", ...labels.map((label) => createElement("span", label))),
  );
}

function renderRequestRates() {
  const rates = samples.slice(1).map((sample, index) => computeRequestRate(samples[index], sample));
  const padded = [...Array(CHART_SAMPLE_COUNT - rates.length).fill(0), ...rates];
  renderColumnChart("traffic", padded, formatCompact, ["a minute ago", "now"], "No recent requests.");
}

function renderScoreHistogram({ edges, counts }, rowCount) {
  const start = Math.max(counts.findIndex(Boolean) - 1, 0);
  const end = counts.findLastIndex(Boolean) + 2;
  const upperBounds = [...edges, 1].slice(start, end);
  const labelStride = Math.ceil(upperBounds.length / 12);
  const labels = upperBounds.map((bound, index) => (index % labelStride ? "" : formatPercent(bound)));
  const fractions = counts.slice(start, end).map((count) => count / (rowCount || 1));
  renderColumnChart("scores", fractions, formatFixedPercent, labels, "No scores yet.");
}

function renderDrift(fields) {
  const getIncrease = (field, key) => (field.live?.[key] ?? 0) - (field.training?.[key] ?? 0);
  const getMaxIncrease = (field) => Math.max(getIncrease(field, "unseen"), getIncrease(field, "missing"), 0);
  const buildCells = (field, key) => [
    createElement(
      getIncrease(field, key) > DRIFT_THRESHOLD ? "td.number.error" : "td.number",
      formatFixedPercent(field.live?.[key]),
    ),
    createElement("td.number.muted", formatFixedPercent(field.training?.[key])),
  ];
  const rows = fields
    .toSorted((left, right) => getMaxIncrease(right) - getMaxIncrease(left))
    .map((field) => {
      const cells = [...buildCells(field, "unseen"), ...buildCells(field, "missing")];
      return createElement("tr", createElement("td", field.field), ...cells);
    });
  getElement("drift").replaceChildren(...rows);
}
