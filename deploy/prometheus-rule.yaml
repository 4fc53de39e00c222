# The groups of prometheus/records.yml and prometheus/alerts.yml, for the Prometheus Operator. A test holds them equal.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: stepwatch
spec:
  groups:
    # A burn of 1 spends the error budget exactly. It is NaN while there are no events.
    - name: stepwatch-objectives
      rules:
        - record: slo:stepwatch_budget:ratio
          expr: 1 - max by (job, slo, tier) (stepwatch_slo_objective_ratio)
        - record: slo:stepwatch_burn:rate5m
          expr: >
            sum by (job, slo, tier) (rate(stepwatch_slo_events_total{result="bad"}[5m]))
            / sum by (job, slo, tier) (rate(stepwatch_slo_events_total[5m]))
            / slo:stepwatch_budget:ratio
        - record: slo:stepwatch_burn:rate30m
          expr: >
            sum by (job, slo, tier) (rate(stepwatch_slo_events_total{result="bad"}[30m]))
            / sum by (job, slo, tier) (rate(stepwatch_slo_events_total[30m]))
            / slo:stepwatch_budget:ratio
        - record: slo:stepwatch_burn:rate1h
          expr: >
            sum by (job, slo, tier) (rate(stepwatch_slo_events_total{result="bad"}[1h]))
            / sum by (job, slo, tier) (rate(stepwatch_slo_events_total[1h]))
            / slo:stepwatch_budget:ratio
        - record: slo:stepwatch_burn:rate6h
          expr: >
            sum by (job, slo, tier) (rate(stepwatch_slo_events_total{result="bad"}[6h]))
            / sum by (job, slo, tier) (rate(stepwatch_slo_events_total[6h]))
            / slo:stepwatch_budget:ratio
        - record: slo:stepwatch_burn:rate3d
          expr: >
            sum by (job, slo, tier) (rate(stepwatch_slo_events_total{result="bad"}[3d]))
            / sum by (job, slo, tier) (rate(stepwatch_slo_events_total[3d]))
            / slo:stepwatch_budget:ratio
        # How many requests missed an SLO; one request can make any number of bad itl events. The step
        # SLO counts no misses, so there it is the lesser of the requests and the bad steps.
        - record: slo:stepwatch_misses:increase1h
          expr: >
            sum by (job, slo, tier) (increase(stepwatch_slo_misses_total[1h]))
            or (
              sum by (job) (increase(stepwatch_requests_total[1h]))
              < on (job) group_right () sum by (job, slo, tier) (increase(stepwatch_slo_events_total{result="bad"}[1h]))
            )
            or sum by (job, slo, tier) (increase(stepwatch_slo_events_total{result="bad"}[1h]))
        - record: slo:stepwatch_misses:increase6h
          expr: >
            sum by (job, slo, tier) (increase(stepwatch_slo_misses_total[6h]))
            or (
              sum by (job) (increase(stepwatch_requests_total[6h]))
              < on (job) group_right () sum by (job, slo, tier) (increase(stepwatch_slo_events_total{result="bad"}[6h]))
            )
            or sum by (job, slo, tier) (increase(stepwatch_slo_events_total{result="bad"}[6h]))
        - record: slo:stepwatch_misses:increase3d
          expr: >
            sum by (job, slo, tier) (increase(stepwatch_slo_misses_total[3d]))
            or (
              sum by (job) (increase(stepwatch_requests_total[3d]))
              < on (job) group_right () sum by (job, slo, tier) (increase(stepwatch_slo_events_total{result="bad"}[3d]))
            )
            or sum by (job, slo, tier) (increase(stepwatch_slo_events_total{result="bad"}[3d]))

    - name: stepwatch-steps
      rules:
        - record: kind:stepwatch_steps:rate1m
          expr: sum without (batch) (rate(stepwatch_step_seconds_count[1m]))
        # The mean step's seconds in each part. The parts add up to the step.
        - record: phase:stepwatch_critical_path_seconds:mean1m
          expr: >
            rate(stepwatch_critical_path_seconds_total[1m])
            / ignoring (phase) group_left () (kind:stepwatch_steps:rate1m > 0)
        # The share of step time that all other ranks spent waiting for this one.
        - record: rank:stepwatch_blame:ratio1m
          expr: >
            rate(stepwatch_rank_blame_seconds_total[1m])
            / ignoring (rank) group_left () (sum without (kind, batch) (rate(stepwatch_step_seconds_sum[1m])) > 0)

    # A replica is compared with those of its job that have the same model and settings, and only on like shapes of step.
    - name: stepwatch-replicas
      rules:
        - record: shape:stepwatch_steps:increase5m
          expr: increase(stepwatch_shape_steps_total[5m]) > 0
        - record: shape:stepwatch_step_seconds:increase5m
          expr: increase(stepwatch_shape_seconds_total[5m]) and shape:stepwatch_steps:increase5m
        # What its steps of one shape would have taken at the mean of all the others.
        - record: shape:stepwatch_peer_seconds:increase5m
          expr: >
            shape:stepwatch_steps:increase5m
            * (
              sum by (job, config, shape) (shape:stepwatch_step_seconds:increase5m)
              - on (job, config, shape) group_right () shape:stepwatch_step_seconds:increase5m
            )
            / (
              sum by (job, config, shape) (shape:stepwatch_steps:increase5m)
              - on (job, config, shape) group_right () shape:stepwatch_steps:increase5m >= 5
            )
        - record: replica:stepwatch_slowdown:ratio5m
          expr: >
            sum without (shape) (shape:stepwatch_step_seconds:increase5m and shape:stepwatch_peer_seconds:increase5m)
            / sum without (shape) (shape:stepwatch_peer_seconds:increase5m)
            and sum without (shape) (shape:stepwatch_steps:increase5m and shape:stepwatch_peer_seconds:increase5m) >= 50

    - name: stepwatch-targets
      rules:
        # A target is ours if its job has our name, or if it has lately answered as a stepwatch.
        - record: instance:stepwatch_targets:up
          expr: >
            up{job=~"(.*/)?stepwatch"}
            or (up and on (job, instance) present_over_time(stepwatch_build_info[6h]))
        # Without a start time, a restart still shows as a counter that fell.
        - record: instance:stepwatch_process_restarts:increase30m
          expr: >
            max without (engine) (changes(stepwatch_start_time_seconds[30m]) or resets(stepwatch_prompt_tokens_total[30m]))

    # The long window shows that it matters, and the short one that it is still happening. At these
    # rates, the long window spends 2%, 5% and 10% of a 30-day budget. On an idle server one slow
    # request is the whole rate, so at least five must have missed.
    - name: stepwatch-burn
      rules:
        - alert: StepwatchFastBurn
          expr: >
            slo:stepwatch_burn:rate1h > 14.4 and slo:stepwatch_burn:rate5m > 14.4
            unless slo:stepwatch_misses:increase1h < 5
          labels:
            severity: page
          annotations:
            summary: >-
              {{ with $labels.tier }}{{ . }}:{{ end }}{{ $labels.slo }} has burnt its error budget {{ printf "%.1f" $value }}× too fast for an hour
              {{- range printf "topk(1, sum by (cause) (increase(stepwatch_slo_misses_total{job=%q, slo=%q, tier=%q}[5m])) > 0)"
              $labels.job $labels.slo $labels.tier | query }}; the commonest cause is {{ .Labels.cause }}{{ end }}
            runbook_url: docs/runbook.md#stepwatchfastburn
        - alert: StepwatchSteadyBurn
          expr: >
            slo:stepwatch_burn:rate6h > 6 and slo:stepwatch_burn:rate30m > 6
            unless slo:stepwatch_misses:increase6h < 5
          labels:
            severity: page
          annotations:
            summary: >-
              {{ with $labels.tier }}{{ . }}:{{ end }}{{ $labels.slo }} has burnt its error budget {{ printf "%.1f" $value }}× too fast for six hours
              {{- range printf "topk(1, sum by (cause) (increase(stepwatch_slo_misses_total{job=%q, slo=%q, tier=%q}[30m])) > 0)"
              $labels.job $labels.slo $labels.tier | query }}; the commonest cause is {{ .Labels.cause }}{{ end }}
            runbook_url: docs/runbook.md#stepwatchsteadyburn
        - alert: StepwatchSlowBurn
          expr: >
            slo:stepwatch_burn:rate3d > 1 and slo:stepwatch_burn:rate6h > 1
            unless slo:stepwatch_misses:increase3d < 5
          labels:
            severity: ticket
          annotations:
            summary: >-
              {{ with $labels.tier }}{{ . }}:{{ end }}{{ $labels.slo }} has burnt its error budget {{ printf "%.1f" $value }}× too fast for three days
              {{- range printf "topk(1, sum by (cause) (increase(stepwatch_slo_misses_total{job=%q, slo=%q, tier=%q}[6h])) > 0)"
              $labels.job $labels.slo $labels.tier | query }}; the commonest cause is {{ .Labels.cause }}{{ end }}
            runbook_url: docs/runbook.md#stepwatchslowburn

    - name: stepwatch-engine
      rules:
        - alert: StepwatchStepStalled
          expr: stepwatch_current_step_age_seconds > 10
          labels:
            severity: page
          annotations:
            summary: 'a step on {{ $labels.instance }}{{ with $labels.engine }} ({{ . }}){{ end }} has run for {{ printf "%.0f" $value }} s'
            runbook_url: docs/runbook.md#stepwatchstepstalled
        - alert: StepwatchStraggler
          expr: stepwatch_rank_speed_ratio < 0.75
          for: 2m
          labels:
            severity: ticket
          annotations:
            summary: 'rank {{ $labels.rank }} on {{ $labels.instance }}{{ with $labels.engine }} ({{ . }}){{ end }} runs at {{ humanizePercentage $value }} of the fastest'
            runbook_url: docs/runbook.md#stepwatchstraggler
        - alert: StepwatchSlowReplica
          expr: replica:stepwatch_slowdown:ratio5m >= 1.4
          for: 2m
          labels:
            severity: ticket
          annotations:
            summary: >-
              {{ $labels.instance }}{{ with $labels.engine }} ({{ . }}){{ end }} is {{ printf "%.1f" $value }}× slower than its peers
              on the same shapes of step
            runbook_url: docs/runbook.md#stepwatchslowreplica
        - alert: StepwatchRanksRestarted
          expr: increase(stepwatch_rank_restarts_total[10m]) > 0
          labels:
            severity: ticket
          annotations:
            summary: 'a rank on {{ $labels.instance }}{{ with $labels.engine }} ({{ . }}){{ end }} failed, and the ranks were started again'
            runbook_url: docs/runbook.md#stepwatchranksrestarted
        - alert: StepwatchReportsDropped
          expr: increase(stepwatch_timing_dropped_total[10m]) > 0
          labels:
            severity: ticket
          annotations:
            summary: '{{ $labels.instance }}{{ with $labels.engine }} ({{ . }}){{ end }} lost timing reports, so its step metrics miss some steps'
            runbook_url: docs/runbook.md#stepwatchreportsdropped

    # A server that is gone counts no bad events, so none of the above would fire.
    - name: stepwatch-availability
      rules:
        - alert: StepwatchTargetDown
          expr: instance:stepwatch_targets:up == 0
          for: 2m
          labels:
            severity: page
          annotations:
            summary: '{{ $labels.instance }} does not answer scrapes'
            runbook_url: docs/runbook.md#stepwatchtargetdown
        - alert: StepwatchEngineNeverStarted
          expr: stepwatch_engine_starting == 1
          for: 30m
          labels:
            severity: page
          annotations:
            summary: 'the engine that {{ $labels.instance }} watches{{ with $labels.engine }} ({{ . }}){{ end }} has not started in half an hour'
            runbook_url: docs/runbook.md#stepwatchengineneverstarted
        - alert: StepwatchEngineDown
          expr: stepwatch_engine_up == 0 unless stepwatch_engine_starting == 1
          for: 2m
          labels:
            severity: page
          annotations:
            summary: 'the engine that {{ $labels.instance }} watches{{ with $labels.engine }} ({{ . }}){{ end }} is hung, dead or not reporting'
            runbook_url: docs/runbook.md#stepwatchenginedown
        # A job that has lost all its targets, or no job at all.
        - alert: StepwatchTargetAbsent
          expr: >
            (group by (job) (present_over_time(instance:stepwatch_targets:up[6h])) unless on (job) instance:stepwatch_targets:up)
            or absent_over_time(instance:stepwatch_targets:up[6h])
          for: 5m
          labels:
            severity: page
          annotations:
            summary: 'Prometheus has no stepwatch to scrape{{ with $labels.job }} in the job {{ . }}{{ end }}'
            runbook_url: docs/runbook.md#stepwatchtargetabsent
        - alert: StepwatchProcessRestarted
          expr: instance:stepwatch_process_restarts:increase30m > 0
          labels:
            severity: ticket
          annotations:
            summary: 'the process on {{ $labels.instance }} has restarted'
            runbook_url: docs/runbook.md#stepwatchprocessrestarted
        # Behind a watcher it is the engine's restarts that count, and only a watcher has engine_up.
        - alert: StepwatchCrashLoop
          expr: >
            (instance:stepwatch_process_restarts:increase30m unless ignoring (engine) stepwatch_engine_up) >= 3
            or round(increase(stepwatch_engine_restarts_total[30m])) >= 3
          labels:
            severity: page
          annotations:
            summary: 'the engine on {{ $labels.instance }}{{ with $labels.engine }} ({{ . }}){{ end }} has restarted {{ $value }} times in half an hour'
            runbook_url: docs/runbook.md#stepwatchcrashloop
