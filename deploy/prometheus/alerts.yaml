# docs/guides/monitoring.md has the runbook for each alert. The scrape job must be named clickodds.
groups:
  - name: clickodds-service
    rules:
      - alert: ClickoddsDown
        expr: up{job="clickodds"} == 0 or absent(up{job="clickodds"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A replica is down or no replica is running.
      - alert: ClickoddsModelNotLoaded
        expr: clickodds_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A replica has no live version of {{ $labels.model }}.
      - alert: ClickoddsFailing
        expr: |
          sum by (model) (rate(clickodds_requests_total{status=~"5.."}[5m]))
            / sum by (model) (rate(clickodds_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} returns 5xx for {{ $value | humanizePercentage }} of requests."
      - alert: ClickoddsRefusing
        expr: |
          sum by (model) (rate(clickodds_requests_total{status=~"4.."}[5m]))
            / sum by (model) (rate(clickodds_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} returns 4xx for {{ $value | humanizePercentage }} of requests."
      - alert: ClickoddsSlow
        expr: |
          histogram_quantile(0.99, sum by (model, route, le) (
            rate(clickodds_request_seconds_bucket{route=~"predict|rank|openrtb"}[5m])
          )) > 0.025
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 latency of {{ $labels.model }} on {{ $labels.route }} is above 25 ms.
      - alert: ClickoddsVersionsDiffer
        expr: count by (model) (count by (model, version) (clickodds_version_info{role="live"})) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replicas serve different versions of {{ $labels.model }}.
      - alert: ClickoddsRedisErrors
        expr: sum by (model) (rate(clickodds_redis_errors_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis calls are failing for {{ $labels.model }}.
      - alert: ClickoddsPredictionLogLosingRows
        expr: |
          sum by (model) (rate(clickodds_logged_rows_total{outcome!="written"}[10m]))
            / sum by (model) (rate(clickodds_logged_rows_total[10m])) > 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The prediction log of {{ $labels.model }} is dropping rows.

  - name: clickodds-drift
    rules:
      # Below one row per second, rates and means are too noisy to alert on.
      - record: version:clickodds_rows:rate10m
        expr: sum by (model, version) (rate(clickodds_probability_count[10m])) > 1
      - alert: ClickoddsUnseenValues
        expr: |
          sum by (model, version, field) (rate(clickodds_unseen_values_total[10m]))
            / ignoring (field) group_left version:clickodds_rows:rate10m
            - max by (model, version, field) (clickodds_training_unseen_share) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.field }} has a much higher unseen rate than in training."
      - alert: ClickoddsMissingValues
        expr: |
          sum by (model, version, field) (rate(clickodds_missing_values_total[10m]))
            / ignoring (field) group_left version:clickodds_rows:rate10m
            - max by (model, version, field) (clickodds_training_missing_share) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.field }} has a much higher missing rate than in training."
      - alert: ClickoddsScoresDrift
        expr: |
          abs(log2(
            sum by (model, version) (rate(clickodds_probability_sum[10m]))
              / version:clickodds_rows:rate10m
              / max by (model, version) (clickodds_base_rate)
          )) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The mean prediction of {{ $labels.model }} is not within 2x of its training CTR.

  # Every replica reports the same live quality and join counters.
  - name: clickodds-outcomes
    rules:
      - alert: ClickoddsMiscalibrated
        expr: |
          abs(log2(
            max by (model, version, target) (clickodds_live_predicted_over_observed)
          )) > 0.32
            and max by (model, version, target) (clickodds_live_positives) >= 300
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The served probabilities of {{ $labels.target }} are not within 25% of the observed rate.
      - alert: ClickoddsPositivesStopped
        expr: |
          max by (model, version, target) (clickodds_live_predicted_positives) > 50
            and max by (model, version, target) (
              clickodds_live_positives / clickodds_live_predicted_positives
            ) < 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Few positives of {{ $labels.target }} arrive for the rows that are shown.
      - alert: ClickoddsLiveAucLow
        expr: |
          max by (model, version, target) (clickodds_live_auc) < 0.55
            and max by (model, version, target) (clickodds_live_positives) >= 300
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The live AUC of {{ $labels.target }} is close to random.
      - alert: ClickoddsOutcomesUnmatched
        expr: |
          sum by (model) (rate(clickodds_outcomes_total{result=~"unmatched|ambiguous"}[10m]))
            / sum by (model) (rate(clickodds_outcomes_total[10m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Outcomes of {{ $labels.model }} match no scored row.
      - alert: ClickoddsJoinLosingRows
        expr: |
          sum by (model) (rate(clickodds_kept_rows_total{result="dropped"}[10m])) > 0
            or max by (model) (rate(clickodds_joined_rows_total{stage="closed_early"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The join of {{ $labels.model }} drops rows or closes label windows early.
      - alert: ClickoddsJoinStalled
        expr: max by (model) (clickodds_outcome_backlog_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Outcomes of {{ $labels.model }} wait more than a minute for the join.
      - alert: ClickoddsLearnerDown
        expr: max by (model, state) (clickodds_learner_state{state=~"paused|failing|stopped"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The learner of {{ $labels.model }} is {{ $labels.state }}.
