# For `promtool test rules`. Each sample is a minute apart unless a case says otherwise.
rule_files:
  - ../../deploy/prometheus/records.yml
  - ../../deploy/prometheus/alerts.yml
evaluation_interval: 1m
# promtool otherwise takes the groups in random order, and an alert may read the last minute's record.
group_eval_order:
  - stepwatch-objectives
  - stepwatch-steps
  - stepwatch-replicas
  - stepwatch-targets
  - stepwatch-burn
  - stepwatch-engine
  - stepwatch-availability

tests:
  - name: an outage pages once the hour is bad enough, and stops soon after it ends
    interval: 1m
    input_series:
      - series: stepwatch_slo_objective_ratio{job="llm", instance="a", slo="ttft"}
        values: 0.99+0x120
      - series: stepwatch_slo_events_total{job="llm", instance="a", slo="ttft", result="good"}
        values: 0+100x60 6000+0x11 6100+100x47
      - series: stepwatch_slo_events_total{job="llm", instance="a", slo="ttft", result="bad"}
        values: 0+0x60 100+100x11 1200+0x47
    alert_rule_test:
      - { eval_time: 65m, alertname: StepwatchFastBurn, exp_alerts: [] }
      - eval_time: 72m
        alertname: StepwatchFastBurn
        exp_alerts:
          - exp_labels: { job: llm, slo: ttft, severity: page }
            exp_annotations:
              summary: ttft has burnt its error budget 20.0× too fast for an hour
              runbook_url: docs/runbook.md#stepwatchfastburn
      - { eval_time: 80m, alertname: StepwatchFastBurn, exp_alerts: [] }

  - name: each steady rate fires its own alert and the milder ones, over all replicas
    interval: 1m
    input_series:
      - series: stepwatch_slo_objective_ratio{job="llm", instance="a", slo="itl"}
        values: 0.99+0x60
      - series: stepwatch_slo_events_total{job="llm", instance="a", slo="itl", result="good"}
        values: 0+92x60
      - series: stepwatch_slo_events_total{job="llm", instance="b", slo="itl", result="bad"}
        values: 0+8x60
      - series: stepwatch_slo_objective_ratio{job="llm", instance="a", slo="e2e"}
        values: 0.99+0x60
      - series: stepwatch_slo_events_total{job="llm", instance="a", slo="e2e", result="good"}
        values: 0+98x60
      - series: stepwatch_slo_events_total{job="llm", instance="a", slo="e2e", result="bad"}
        values: 0+2x60
    alert_rule_test:
      - { eval_time: 60m, alertname: StepwatchFastBurn, exp_alerts: [] }
      - eval_time: 60m
        alertname: StepwatchSteadyBurn
        exp_alerts:
          - exp_labels: { job: llm, slo: itl, severity: page }
            exp_annotations:
              summary: itl has burnt its error budget 8.0× too fast for six hours
              runbook_url: docs/runbook.md#stepwatchsteadyburn
      - eval_time: 60m
        alertname: StepwatchSlowBurn
        exp_alerts:
          - exp_labels: { job: llm, slo: itl, severity: ticket }
            exp_annotations:
              summary: itl has burnt its error budget 8.0× too fast for three days
              runbook_url: docs/runbook.md#stepwatchslowburn
          - exp_labels: { job: llm, slo: e2e, severity: ticket }
            exp_annotations:
              summary: e2e has burnt its error budget 2.0× too fast for three days
              runbook_url: docs/runbook.md#stepwatchslowburn

  - name: an idle server and a burn within budget fire nothing
    interval: 1m
    input_series:
      - series: stepwatch_slo_objective_ratio{job="idle", slo="ttft"}
        values: 0.99+0x30
      - series: stepwatch_slo_events_total{job="idle", slo="ttft", result="bad"}
        values: 0+0x30
      - series: stepwatch_slo_objective_ratio{job="llm", slo="ttft"}
        values: 0.99+0x30
      - series: stepwatch_slo_events_total{job="llm", slo="ttft", result="good"}
        values: 0+199x30
      - series: stepwatch_slo_events_total{job="llm", slo="ttft", result="bad"}
        values: 0+1x30
      - series: up{job="stepwatch", instance="a"}
        values: 1+0x30
    promql_expr_test:
      - { expr: ALERTS, eval_time: 30m, exp_samples: [] }

  - name: a lasting straggler, a stalled step and lost reports
    interval: 1m
    input_series:
      - series: stepwatch_rank_speed_ratio{instance="a", rank="0"}
        values: 1 1 0.5 1 1
      - series: stepwatch_rank_speed_ratio{instance="a", rank="1"}
        values: 1 0.6 0.6 0.6 0.6
      - series: stepwatch_current_step_age_seconds{instance="a"}
        values: 0.01 2 25 0
      - series: stepwatch_timing_dropped_total{instance="a"}
        values: 0 0 0 3+0x20
    alert_rule_test:
      - { eval_time: 2m, alertname: StepwatchStraggler, exp_alerts: [] }
      - eval_time: 4m
        alertname: StepwatchStraggler
        exp_alerts:
          - exp_labels: { instance: a, rank: "1", severity: ticket }
            exp_annotations:
              summary: rank 1 on a runs at 60% of the fastest
              runbook_url: docs/runbook.md#stepwatchstraggler
      - { eval_time: 1m, alertname: StepwatchStepStalled, exp_alerts: [] }
      - eval_time: 2m
        alertname: StepwatchStepStalled
        exp_alerts:
          - exp_labels: { instance: a, severity: page }
            exp_annotations:
              summary: a step on a has run for 25 s
              runbook_url: docs/runbook.md#stepwatchstepstalled
      - eval_time: 4m
        alertname: StepwatchReportsDropped
        exp_alerts:
          - exp_labels: { instance: a, severity: ticket }
            exp_annotations:
              summary: "a lost timing reports, so its step metrics miss some steps"
              runbook_url: docs/runbook.md#stepwatchreportsdropped
      - { eval_time: 15m, alertname: StepwatchReportsDropped, exp_alerts: [] }

  - name: the mean step and the share of blame
    interval: 15s
    input_series:
      - series: stepwatch_step_seconds_count{kind="decode", batch="1"}
        values: 0+30x8
      - series: stepwatch_step_seconds_count{kind="decode", batch="2-8"}
        values: 0+30x8
      - series: stepwatch_step_seconds_sum{kind="decode", batch="1"}
        values: 0+15x8
      - series: stepwatch_critical_path_seconds_total{kind="decode", phase="mlp"}
        values: 0+7.5x8
      - series: stepwatch_rank_blame_seconds_total{rank="1"}
        values: 0+3.75x8
    promql_expr_test:
      - expr: phase:stepwatch_critical_path_seconds:mean1m
        eval_time: 2m
        exp_samples:
          - { labels: 'phase:stepwatch_critical_path_seconds:mean1m{kind="decode", phase="mlp"}', value: 0.125 }
      - expr: rank:stepwatch_blame:ratio1m
        eval_time: 2m
        exp_samples:
          - { labels: 'rank:stepwatch_blame:ratio1m{rank="1"}', value: 0.25 }

  - name: one slow request on an idle server fires nothing, however many tokens it had
    interval: 1m
    input_series:
      - series: stepwatch_slo_objective_ratio{job="llm", slo="ttft"}
        values: 0.99+0x70
      - series: stepwatch_slo_events_total{job="llm", slo="ttft", result="bad"}
        values: 0+0x9 1+0x60
      - series: stepwatch_slo_misses_total{job="llm", slo="ttft", cause="long_prompt"}
        values: 0+0x9 1+0x60
      - series: stepwatch_slo_objective_ratio{job="llm", slo="itl"}
        values: 0.99+0x70
      - series: stepwatch_slo_events_total{job="llm", slo="itl", result="bad"}
        values: 0+0x9 500+0x60
      - series: stepwatch_slo_misses_total{job="llm", slo="itl", cause="long_prompt"}
        values: 0+0x9 1+0x60
      - series: stepwatch_slo_objective_ratio{job="llm", slo="step"}
        values: 0.99+0x70
      - series: stepwatch_slo_events_total{job="llm", slo="step", result="bad"}
        values: 0+0x9 500+0x60
      - series: stepwatch_requests_total{job="llm", outcome="stop"}
        values: 0+0x9 1+0x60
      - series: up{job="stepwatch", instance="a"}
        values: 1+0x70
    promql_expr_test:
      - { expr: "count(slo:stepwatch_burn:rate1h > 14.4)", eval_time: 11m, exp_samples: [{ value: 3 }] }
      - { expr: "count_over_time(ALERTS[70m])", eval_time: 70m, exp_samples: [] }

  - name: an outage at a request a minute pages, and names its cause
    interval: 1m
    input_series:
      - series: stepwatch_slo_objective_ratio{job="llm", slo="ttft"}
        values: 0.99+0x70
      - series: stepwatch_slo_events_total{job="llm", slo="ttft", result="bad"}
        values: 0+0x9 1+1x60
      - series: stepwatch_slo_misses_total{job="llm", slo="ttft", cause="kv_full"}
        values: 0+0x9 1+1x60
      - series: stepwatch_slo_misses_total{job="llm", slo="ttft", cause="long_prompt"}
        values: 0+0x12 1+0x57
      - series: stepwatch_slo_objective_ratio{job="llm", slo="step"}
        values: 0.99+0x70
      - series: stepwatch_slo_events_total{job="llm", slo="step", result="bad"}
        values: 0+0x9 500+500x60
      - series: stepwatch_requests_total{job="llm", outcome="stop"}
        values: 0+0x9 1+1x60
    alert_rule_test:
      - { eval_time: 12m, alertname: StepwatchFastBurn, exp_alerts: [] }
      - eval_time: 15m
        alertname: StepwatchFastBurn
        exp_alerts:
          - exp_labels: { job: llm, slo: ttft, severity: page }
            exp_annotations:
              summary: ttft has burnt its error budget 100.0× too fast for an hour; the commonest cause is kv_full
              runbook_url: docs/runbook.md#stepwatchfastburn
          - exp_labels: { job: llm, slo: step, severity: page }
            exp_annotations:
              summary: step has burnt its error budget 100.0× too fast for an hour
              runbook_url: docs/runbook.md#stepwatchfastburn

  - name: a second objective on a latency burns its own budget
    interval: 1m
    input_series:
      - series: stepwatch_slo_objective_ratio{job="llm", slo="ttft"}
        values: 0.9+0x70
      - series: stepwatch_slo_events_total{job="llm", slo="ttft", result="bad"}
        values: 0+2x70
      - series: stepwatch_slo_misses_total{job="llm", slo="ttft", cause="long_prompt"}
        values: 0+2x70
      - series: stepwatch_slo_events_total{job="llm", slo="ttft", result="good"}
        values: 0+98x70
      - series: stepwatch_slo_objective_ratio{job="llm", slo="ttft<2s@99.9%"}
        values: 0.999+0x70
      - series: stepwatch_slo_events_total{job="llm", slo="ttft<2s@99.9%", result="bad"}
        values: 0+2x70
      - series: stepwatch_slo_misses_total{job="llm", slo="ttft<2s@99.9%", cause="batch_full"}
        values: 0+2x70
      - series: stepwatch_slo_events_total{job="llm", slo="ttft<2s@99.9%", result="good"}
        values: 0+98x70
    alert_rule_test:
      - eval_time: 60m
        alertname: StepwatchFastBurn
        exp_alerts:
          - exp_labels: { job: llm, slo: "ttft<2s@99.9%", severity: page }
            exp_annotations:
              summary: ttft<2s@99.9% has burnt its error budget 20.0× too fast for an hour; the commonest cause is batch_full
              runbook_url: docs/runbook.md#stepwatchfastburn

  - name: a target that stays down pages under any job, and a blip or another program does not
    interval: 1m
    input_series:
      - series: up{job="llm", instance="died"}
        values: 1 1 0+0x60
      - series: stepwatch_build_info{job="llm", instance="died"}
        values: 1 1 stale
      - series: up{job="llm", instance="blip"}
        values: 1 1 0 1+0x60
      - series: stepwatch_build_info{job="llm", instance="blip"}
        values: 1 1 stale 1+0x60
      - series: up{job="prod/stepwatch", instance="never"}
        values: 0+0x60
      - series: up{job="llm", instance="database"}
        values: 0+0x60
    alert_rule_test:
      - { eval_time: 1m, alertname: StepwatchTargetDown, exp_alerts: [] }
      - eval_time: 3m
        alertname: StepwatchTargetDown
        exp_alerts:
          - exp_labels: { job: prod/stepwatch, instance: never, severity: page }
            exp_annotations:
              summary: never does not answer scrapes
              runbook_url: docs/runbook.md#stepwatchtargetdown
      - eval_time: 60m
        alertname: StepwatchTargetDown
        exp_alerts:
          - exp_labels: { job: prod/stepwatch, instance: never, severity: page }
            exp_annotations:
              summary: never does not answer scrapes
              runbook_url: docs/runbook.md#stepwatchtargetdown
          - exp_labels: { job: llm, instance: died, severity: page }
            exp_annotations:
              summary: died does not answer scrapes
              runbook_url: docs/runbook.md#stepwatchtargetdown
      - { eval_time: 60m, alertname: StepwatchTargetAbsent, exp_alerts: [] }

  - name: a job that loses its last stepwatch pages, and one whose pod is replaced does not
    interval: 1m
    input_series:
      - series: up{job="pods", instance="a"}
        values: 1 1 stale
      - series: stepwatch_build_info{job="pods", instance="a"}
        values: 1 1 stale
      - series: up{job="pods", instance="database"}
        values: 1+0x60
      - series: up{job="stepwatch", instance="old"}
        values: 1 1 stale
      - series: up{job="stepwatch", instance="new"}
        values: _ _ _ _ 1+0x60
    alert_rule_test:
      - { eval_time: 6m, alertname: StepwatchTargetAbsent, exp_alerts: [] }
      - eval_time: 8m
        alertname: StepwatchTargetAbsent
        exp_alerts:
          - exp_labels: { job: pods, severity: page }
            exp_annotations:
              summary: Prometheus has no stepwatch to scrape in the job pods
              runbook_url: docs/runbook.md#stepwatchtargetabsent

  - name: rules with nothing to watch page
    interval: 1m
    input_series:
      - series: up{job="database", instance="a"}
        values: 1+0x10
    alert_rule_test:
      - eval_time: 6m
        alertname: StepwatchTargetAbsent
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations:
              summary: Prometheus has no stepwatch to scrape
              runbook_url: docs/runbook.md#stepwatchtargetabsent

  - name: restarts of the ranks and of the process are tickets, and a crash loop pages
    interval: 1m
    input_series:
      - series: stepwatch_rank_restarts_total{instance="a"}
        values: 0 0 1+0x40
      - series: stepwatch_start_time_seconds{instance="a"}
        values: 7 7 100 100 200 200 300+0x40
      - series: stepwatch_prompt_tokens_total{instance="a"}
        values: 0+0x46
      - series: stepwatch_prompt_tokens_total{instance="embedded"}
        values: 50 60 70 5+10x40
    alert_rule_test:
      - { eval_time: 1m, alertname: StepwatchRanksRestarted, exp_alerts: [] }
      - eval_time: 2m
        alertname: StepwatchRanksRestarted
        exp_alerts:
          - exp_labels: { instance: a, severity: ticket }
            exp_annotations:
              summary: a rank on a failed, and the ranks were started again
              runbook_url: docs/runbook.md#stepwatchranksrestarted
      - { eval_time: 15m, alertname: StepwatchRanksRestarted, exp_alerts: [] }
      - { eval_time: 1m, alertname: StepwatchProcessRestarted, exp_alerts: [] }
      - eval_time: 3m
        alertname: StepwatchProcessRestarted
        exp_alerts:
          - exp_labels: { instance: a, severity: ticket }
            exp_annotations:
              summary: the process on a has restarted
              runbook_url: docs/runbook.md#stepwatchprocessrestarted
          - exp_labels: { instance: embedded, severity: ticket }
            exp_annotations:
              summary: the process on embedded has restarted
              runbook_url: docs/runbook.md#stepwatchprocessrestarted
      - { eval_time: 5m, alertname: StepwatchCrashLoop, exp_alerts: [] }
      - eval_time: 6m
        alertname: StepwatchCrashLoop
        exp_alerts:
          - exp_labels: { instance: a, severity: page }
            exp_annotations:
              summary: the engine on a has restarted 3 times in half an hour
              runbook_url: docs/runbook.md#stepwatchcrashloop
      - { eval_time: 40m, alertname: StepwatchCrashLoop, exp_alerts: [] }
      - { eval_time: 40m, alertname: StepwatchProcessRestarted, exp_alerts: [] }

  - name: a watched engine's restarts are a crash loop, and its watcher's are not
    interval: 1m
    input_series:
      - series: stepwatch_engine_up{instance="engine-restarts"}
        values: 1+0x10
      - series: stepwatch_engine_restarts_total{instance="engine-restarts"}
        values: 0 0 1 1 2 2 3+0x4
      - series: stepwatch_engine_up{instance="watcher-restarts"}
        values: 1+0x10
      - series: stepwatch_start_time_seconds{instance="watcher-restarts"}
        values: 7 7 100 100 200 200 300+0x4
    alert_rule_test:
      - eval_time: 8m
        alertname: StepwatchCrashLoop
        exp_alerts:
          - exp_labels: { instance: engine-restarts, severity: page }
            exp_annotations:
              summary: the engine on engine-restarts has restarted 3 times in half an hour
              runbook_url: docs/runbook.md#stepwatchcrashloop

  - name: a watched engine that stays down pages, and one that restarts in time does not
    interval: 1m
    input_series:
      - series: stepwatch_engine_up{job="llm", instance="a"}
        values: 1 0 1 1 0 0 0 0
    alert_rule_test:
      - { eval_time: 3m, alertname: StepwatchEngineDown, exp_alerts: [] }
      - eval_time: 7m
        alertname: StepwatchEngineDown
        exp_alerts:
          - exp_labels: { job: llm, instance: a, severity: page }
            exp_annotations:
              summary: the engine that a watches is hung, dead or not reporting
              runbook_url: docs/runbook.md#stepwatchenginedown

  - name: a slow start pages nobody until it has taken half an hour
    interval: 1m
    input_series:
      - series: stepwatch_engine_up{instance="a"}
        values: 0x40
      - series: stepwatch_engine_starting{instance="a"}
        values: 1x40
    alert_rule_test:
      - { eval_time: 29m, alertname: StepwatchEngineDown, exp_alerts: [] }
      - { eval_time: 29m, alertname: StepwatchEngineNeverStarted, exp_alerts: [] }
      - eval_time: 31m
        alertname: StepwatchEngineNeverStarted
        exp_alerts:
          - exp_labels: { instance: a, severity: page }
            exp_annotations:
              summary: the engine that a watches has not started in half an hour
              runbook_url: docs/runbook.md#stepwatchengineneverstarted

  - name: a tier burns its own budget, whatever the others do
    interval: 1m
    input_series:
      - series: stepwatch_slo_objective_ratio{job="llm", instance="a", slo="ttft"}
        values: 0.5+0x70
      - series: stepwatch_slo_events_total{job="llm", instance="a", slo="ttft", result="good"}
        values: 0+10000x70
      - series: stepwatch_slo_objective_ratio{job="llm", instance="a", slo="ttft", tier="chat"}
        values: 0.99+0x70
      - series: stepwatch_slo_events_total{job="llm", instance="a", slo="ttft", tier="chat", result="bad"}
        values: 0+10x70
      - series: stepwatch_slo_misses_total{job="llm", instance="a", slo="ttft", tier="chat", cause="kv_full"}
        values: 0+10x70
    alert_rule_test:
      - eval_time: 65m
        alertname: StepwatchFastBurn
        exp_alerts:
          - exp_labels: { job: llm, slo: ttft, tier: chat, severity: page }
            exp_annotations:
              summary: chat:ttft has burnt its error budget 100.0× too fast for an hour; the commonest cause is kv_full
              runbook_url: docs/runbook.md#stepwatchfastburn

  - name: a slow replica is named, and neither heavier traffic, other settings nor a few steps make one
    interval: 1m
    input_series:
      - series: stepwatch_shape_steps_total{job="llm", instance="light", config="x", shape="decode/0/0"}
        values: 0+1000x10
      - series: stepwatch_shape_seconds_total{job="llm", instance="light", config="x", shape="decode/0/0"}
        values: 0+10x10
      - series: stepwatch_shape_steps_total{job="llm", instance="heavy", config="x", shape="decode/0/0"}
        values: 0+100x10
      - series: stepwatch_shape_seconds_total{job="llm", instance="heavy", config="x", shape="decode/0/0"}
        values: 0+1x10
      - series: stepwatch_shape_steps_total{job="llm", instance="heavy", config="x", shape="decode/15/0"}
        values: 0+1000x10
      - series: stepwatch_shape_seconds_total{job="llm", instance="heavy", config="x", shape="decode/15/0"}
        values: 0+50x10
      - series: stepwatch_shape_steps_total{job="llm", instance="w", engine="slow", config="x", shape="decode/0/0"}
        values: 0+500x10
      - series: stepwatch_shape_seconds_total{job="llm", instance="w", engine="slow", config="x", shape="decode/0/0"}
        values: 0+10x10
      - series: stepwatch_shape_steps_total{job="llm", instance="other", config="y", shape="decode/0/0"}
        values: 0+500x10
      - series: stepwatch_shape_seconds_total{job="llm", instance="other", config="y", shape="decode/0/0"}
        values: 0+20x10
      - series: stepwatch_shape_steps_total{job="llm", instance="idle", config="x", shape="decode/0/0"}
        values: 0+2x10
      - series: stepwatch_shape_seconds_total{job="llm", instance="idle", config="x", shape="decode/0/0"}
        values: 0+0.02x10
      - series: stepwatch_shape_steps_total{job="llm", instance="idle", config="x", shape="decode/15/0"}
        values: 0+5x10
      - series: stepwatch_shape_seconds_total{job="llm", instance="idle", config="x", shape="decode/15/0"}
        values: 0+1x10
    alert_rule_test:
      - eval_time: 10m
        alertname: StepwatchSlowReplica
        exp_alerts:
          - exp_labels: { job: llm, instance: w, engine: slow, config: x, severity: ticket }
            exp_annotations:
              summary: w (slow) is 2.0× slower than its peers on the same shapes of step
              runbook_url: docs/runbook.md#stepwatchslowreplica
