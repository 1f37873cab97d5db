// Number formatters. A value that is not finite is formatted as a dash.

function createFormatter(options) {
  const formatter = new Intl.NumberFormat("en", options);
  return (number) => (Number.isFinite(number) ? formatter.format(number) : "–");
}

export const formatCompact = createFormatter({ notation: "compact", maximumSignificantDigits: 3 });
export const formatPercent = createFormatter({ style: "percent", maximumSignificantDigits: 3 });
export const formatFixedPercent = createFormatter({ style: "percent", minimumFractionDigits: 1 });
export const formatMetric = createFormatter({ minimumSignificantDigits: 4, maximumSignificantDigits: 4 });
export const formatSigned = createFormatter({ signDisplay: "exceptZero", minimumFractionDigits: 3 });
