# In each test, model "bad" must fire and model "good", just below the threshold, must not.
rule_files: [alerts.yaml]
tests:
  - name: replicas
    interval: 1m
    input_series:
      - {series: 'up{job="clickodds", instance="a"}', values: 1x20 stale}
      - {series: 'up{job="clickodds", instance="b"}', values: 1x5 0x14 stale}
      - {series: 'clickodds_ready{model="good"}', values: 0x2 1x17}
      - {series: 'clickodds_ready{model="bad"}', values: 0x20}
      - {series: 'clickodds_version_info{model="good", version="1", role="live", instance="a"}', values: 1x20}
      - {series: 'clickodds_version_info{model="good", version="1", role="live", instance="b"}', values: 1x20}
      - {series: 'clickodds_version_info{model="good", version="2", role="canary"}', values: 1x20}
      - {series: 'clickodds_version_info{model="bad", version="1", role="live", instance="a"}', values: 1x20}
      - {series: 'clickodds_version_info{model="bad", version="2", role="live", instance="b"}', values: 1x20}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 4m
        exp_samples: []
    alert_rule_test:
      - alertname: ClickoddsDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: clickodds, instance: b}
            exp_annotations: &down {summary: "A replica is down or no replica is running."}
      - alertname: ClickoddsDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: clickodds}
            exp_annotations: *down
      - alertname: ClickoddsModelNotLoaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: &critical {severity: critical, model: bad}
            exp_annotations: {summary: A replica has no live version of bad.}
      - alertname: ClickoddsVersionsDiffer
        eval_time: 15m
        exp_alerts:
          - exp_labels: &warning {severity: warning, model: bad}
            exp_annotations: {summary: Replicas serve different versions of bad.}

  - name: requests
    interval: 1m
    input_series:
      - {series: 'clickodds_requests_total{model="good", status="200"}', values: 0+951x30}
      - {series: 'clickodds_requests_total{model="good", status="422"}', values: 0+40x30}
      - {series: 'clickodds_requests_total{model="good", status="503"}', values: 0+9x30}
      - {series: 'clickodds_requests_total{model="bad", status="200"}', values: 0+920x30}
      - {series: 'clickodds_requests_total{model="bad", status="422"}', values: 0+60x30}
      - {series: 'clickodds_requests_total{model="bad", status="503"}', values: 0+20x30}
      - {series: 'clickodds_request_seconds_bucket{model="good", route="rank", le="0.025"}', values: 0+995x30}
      - {series: 'clickodds_request_seconds_bucket{model="good", route="rank", le="0.05"}', values: 0+1000x30}
      - {series: 'clickodds_request_seconds_bucket{model="good", route="rank", le="+Inf"}', values: 0+1000x30}
      - {series: 'clickodds_request_seconds_bucket{model="good", route="predict/batch", le="1"}', values: 0+10x30}
      - {series: 'clickodds_request_seconds_bucket{model="good", route="predict/batch", le="+Inf"}', values: 0+10x30}
      - {series: 'clickodds_request_seconds_bucket{model="bad", route="rank", le="0.025"}', values: 0+980x30}
      - {series: 'clickodds_request_seconds_bucket{model="bad", route="rank", le="0.05"}', values: 0+1000x30}
      - {series: 'clickodds_request_seconds_bucket{model="bad", route="rank", le="+Inf"}', values: 0+1000x30}
      - {series: 'clickodds_redis_errors_total{model="good"}', values: 0x22 5x7}
      - {series: 'clickodds_redis_errors_total{model="bad"}', values: 0+5x30}
      - {series: 'clickodds_logged_rows_total{model="good", outcome="written"}', values: 0+995x30}
      - {series: 'clickodds_logged_rows_total{model="good", outcome="dropped"}', values: 0+5x30}
      - {series: 'clickodds_logged_rows_total{model="bad", outcome="written"}', values: 0+980x30}
      - {series: 'clickodds_logged_rows_total{model="bad", outcome="failed"}', values: 0+20x30}
    alert_rule_test:
      - alertname: ClickoddsFailing
        eval_time: 28m
        exp_alerts:
          - exp_labels: *critical
            exp_annotations: {summary: bad returns 5xx for 2% of requests.}
      - alertname: ClickoddsRefusing
        eval_time: 28m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: bad returns 4xx for 6% of requests.}
      - alertname: ClickoddsSlow
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad, route: rank}
            exp_annotations: {summary: The p99 latency of bad on rank is above 25 ms.}
      - alertname: ClickoddsRedisErrors
        eval_time: 28m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: Redis calls are failing for bad.}
      - alertname: ClickoddsPredictionLogLosingRows
        eval_time: 28m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: The prediction log of bad is dropping rows.}

  - name: drift; "idle" has drifted, but has too little traffic to alert
    interval: 1m
    input_series:
      - {series: 'clickodds_probability_count{model="good", version="1"}', values: 0+1000x30}
      - {series: 'clickodds_probability_sum{model="good", version="1"}', values: 0+19x30}
      - {series: 'clickodds_base_rate{model="good", version="1"}', values: 0.01x30}
      - {series: 'clickodds_unseen_values_total{model="good", version="1", field="ip"}', values: 0+590x30}
      - {series: 'clickodds_training_unseen_share{model="good", version="1", field="ip"}', values: 0.4x30}
      - {series: 'clickodds_missing_values_total{model="good", version="1", field="ip"}', values: 0+190x30}
      - {series: 'clickodds_training_missing_share{model="good", version="1", field="ip"}', values: 0x30}
      - {series: 'clickodds_probability_count{model="bad", version="1"}', values: 0+1000x30}
      - {series: 'clickodds_probability_sum{model="bad", version="1"}', values: 0+4x30}
      - {series: 'clickodds_base_rate{model="bad", version="1"}', values: 0.01x30}
      - {series: 'clickodds_unseen_values_total{model="bad", version="1", field="ip"}', values: 0+610x30}
      - {series: 'clickodds_training_unseen_share{model="bad", version="1", field="ip"}', values: 0.4x30}
      - {series: 'clickodds_missing_values_total{model="bad", version="1", field="ip"}', values: 0+210x30}
      - {series: 'clickodds_training_missing_share{model="bad", version="1", field="ip"}', values: 0x30}
      - {series: 'clickodds_probability_count{model="idle", version="1"}', values: 0+10x30}
      - {series: 'clickodds_probability_sum{model="idle", version="1"}', values: 0+9x30}
      - {series: 'clickodds_base_rate{model="idle", version="1"}', values: 0.01x30}
    alert_rule_test:
      - alertname: ClickoddsUnseenValues
        eval_time: 28m
        exp_alerts:
          - exp_labels: &field {severity: warning, model: bad, version: "1", field: ip}
            exp_annotations: {summary: ip has a much higher unseen rate than in training.}
      - alertname: ClickoddsMissingValues
        eval_time: 28m
        exp_alerts:
          - exp_labels: *field
            exp_annotations: {summary: ip has a much higher missing rate than in training.}
      - alertname: ClickoddsScoresDrift
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad, version: "1"}
            exp_annotations: {summary: The mean prediction of bad is not within 2x of its training CTR.}

  - name: outcomes
    interval: 1m
    input_series:
      - {series: 'clickodds_live_predicted_over_observed{model="good", version="1", target="click"}', values: 1.2x30}
      - {series: 'clickodds_live_predicted_over_observed{model="bad", version="1", target="click"}', values: 0.75x30}
      - {series: 'clickodds_live_positives{model="good", version="1", target="click"}', values: 400x30}
      - {series: 'clickodds_live_positives{model="bad", version="1", target="click"}', values: 400x30}
      - {series: 'clickodds_live_positives{model="silent", version="1", target="click"}', values: 0x30}
      - {series: 'clickodds_live_predicted_positives{model="good", version="1", target="click"}', values: 480x30}
      - {series: 'clickodds_live_predicted_positives{model="bad", version="1", target="click"}', values: 300x30}
      - {series: 'clickodds_live_predicted_positives{model="silent", version="1", target="click"}', values: 100x30}
      - {series: 'clickodds_live_auc{model="good", version="1", target="click"}', values: 0.56x30}
      - {series: 'clickodds_live_auc{model="bad", version="1", target="click"}', values: 0.54x30}
      - {series: 'clickodds_outcomes_total{model="good", result="joined"}', values: 0+96x30}
      - {series: 'clickodds_outcomes_total{model="good", result="unmatched"}', values: 0+4x30}
      - {series: 'clickodds_joined_rows_total{model="good", stage="closed_early"}', values: 0+0x30}
      - {series: 'clickodds_outcome_backlog_seconds{model="good"}', values: 50x30}
      - {series: 'clickodds_outcomes_total{model="bad", result="joined"}', values: 0+94x30}
      - {series: 'clickodds_outcomes_total{model="bad", result="unmatched"}', values: 0+6x30}
      - {series: 'clickodds_joined_rows_total{model="bad", stage="closed_early"}', values: 0+1x30}
      - {series: 'clickodds_outcome_backlog_seconds{model="bad"}', values: 70x30}
    alert_rule_test:
      - alertname: ClickoddsMiscalibrated
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad, version: "1", target: click}
            exp_annotations: {summary: The served probabilities of click are not within 25% of the observed rate.}
      - alertname: ClickoddsPositivesStopped
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, model: silent, version: "1", target: click}
            exp_annotations: {summary: Few positives of click arrive for the rows that are shown.}
      - alertname: ClickoddsLiveAucLow
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad, version: "1", target: click}
            exp_annotations: {summary: The live AUC of click is close to random.}
      - alertname: ClickoddsOutcomesUnmatched
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: Outcomes of bad match no scored row.}
      - alertname: ClickoddsJoinLosingRows
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: The join of bad drops rows or closes label windows early.}
      - alertname: ClickoddsJoinStalled
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: Outcomes of bad wait more than a minute for the join.}

  - interval: 1m
    input_series:
      - {series: 'clickodds_learner_state{model="good", state="learning"}', values: 1x10}
      - {series: 'clickodds_learner_state{model="good", state="paused"}', values: 0x10}
      - {series: 'clickodds_learner_state{model="bad", state="paused"}', values: 1x10}
    alert_rule_test:
      - alertname: ClickoddsLearnerDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad, state: paused}
            exp_annotations: {summary: The learner of bad is paused.}
