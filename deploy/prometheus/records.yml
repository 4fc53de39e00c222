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
