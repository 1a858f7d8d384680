# Input for `promtool test rules`. The rules are those of docs/monitoring.md.
rule_files: [rules.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'pgwake_up', values: '1x50 0x10' }
      - { series: 'pgwake_tasks_dead_total{queue="first",job_name="a"}', values: '_x20 3x30' }
      - { series: 'pgwake_tasks_dead_total{queue="more",job_name="a"}', values: '5x20 6x30' }
      - { series: 'pgwake_tasks_dead_total{queue="old",job_name="a"}', values: '5x50' }
      - { series: 'pgwake_queue_backlog_age_seconds{queue="behind"}', values: '0+60x50' }
      - { series: 'pgwake_queue_backlog_age_seconds{queue="paused"}', values: '0+60x50' }
      - { series: 'pgwake_queue_paused{queue="paused"}', values: '1x50' }
      - { series: 'pgwake_queue_unserved{queue="behind"}', values: '1x50' }
      - { series: 'pgwake_queue_unserved{queue="old"}', values: '0x50' }
      - { series: 'pgwake_attempts_failed_total{queue="more"}', values: '0+5x50' }
      - { series: 'pgwake_tasks_done_total{queue="more"}', values: '0+10x50' }
      - { series: 'pgwake_attempts_failed_total{queue="old"}', values: '0+5x50' }
      - { series: 'pgwake_tasks_done_total{queue="old"}', values: '0+100x50' }
    alert_rule_test:
      - { eval_time: 5m, alertname: PgwakeTasksAreDying }
      - { eval_time: 22m, alertname: PgwakeTasksAreDying, exp_alerts: [{ exp_labels: { queue: first } }, { exp_labels: { queue: more } }] }
      - { eval_time: 40m, alertname: PgwakeTasksAreDying }
      - { eval_time: 22m, alertname: PgwakeQueueIsBehind, exp_alerts: [{ exp_labels: { queue: behind } }] }
      - { eval_time: 22m, alertname: PgwakeQueueHasNoWorker, exp_alerts: [{ exp_labels: { queue: behind } }] }
      - { eval_time: 22m, alertname: PgwakeAttemptsAreFailing, exp_alerts: [{ exp_labels: { queue: more } }] }
      - { eval_time: 22m, alertname: PgwakeDown }
      - { eval_time: 55m, alertname: PgwakeDown, exp_alerts: [{ exp_labels: {} }] }
