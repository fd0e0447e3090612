# Each rule of config/alerts.yml fires when it should, and stays quiet in the case that looks most like it.
#   promtool test rules tests/real/alerts.test.yml
# The instances a and b are gateways of one deployment.

rule_files: [../../config/alerts.yml]

tests:
  - name: one gateway goes down, and then the other
    interval: 1m
    input_series:
      - {series: 'up{job="usher",instance="a"}', values: 1x4 0x15}
      - {series: 'up{job="usher",instance="b"}', values: 1 0 1x8 0x9}
    alert_rule_test:
      - {eval_time: 1m, alertname: UsherGatewayDown}
      - eval_time: 8m
        alertname: UsherGatewayDown
        exp_alerts:
          - exp_labels: {severity: warning, job: usher, instance: a}
            exp_annotations:
              summary: Gateway a is down while others serve. Read its log and restart it.
      - {eval_time: 8m, alertname: UsherDown}
      - {eval_time: 15m, alertname: UsherGatewayDown}
      - eval_time: 15m
        alertname: UsherDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No gateway can be scraped. Start one, or check the scrape job's name, address and admin token.

  - name: the store fails for a moment and then for good, which does not count as gateways being apart
    interval: 1m
    input_series:
      - {series: 'usher_store_up{job="usher",instance="a"}', values: 1 0 1 0x12}
      - {series: 'usher_store_up{job="usher",instance="b"}', values: 1x15}
      - {series: 'usher_gateways{job="usher",instance="a"}', values: 2x2 1x12}
      - {series: 'usher_gateways{job="usher",instance="b"}', values: 2x2 1x12}
    alert_rule_test:
      - {eval_time: 1m, alertname: UsherStoreDown}
      - eval_time: 6m
        alertname: UsherStoreDown
        exp_alerts:
          - exp_labels: {severity: critical, job: usher, instance: a}
            exp_annotations:
              summary: Gateway a cannot use its store. Check the database, or the disk's free space.
              description: Routing goes on, but keys cannot be changed. The dashboard shows the store's error.
      - {eval_time: 15m, alertname: UsherGatewaysApart}

  - name: the lead passes on, and then nobody takes it
    interval: 1m
    input_series:
      - {series: 'usher_leader{job="usher",instance="a"}', values: 1x3 0x12}
      - {series: 'usher_leader{job="usher",instance="b"}', values: 0x4 1x4 0x6}
    alert_rule_test:
      - {eval_time: 4m, alertname: UsherNoLeader}
      - {eval_time: 9m, alertname: UsherNoLeader}
      - eval_time: 13m
        alertname: UsherNoLeader
        exp_alerts:
          - exp_labels: {severity: critical, job: usher}
            exp_annotations:
              summary: No gateway leads, so nothing scales. Check that the gateways reach PostgreSQL, and that all are scraped.

  - name: two gateways share a store, and then each has its own, beside a lone gateway in another job
    interval: 1m
    input_series:
      - {series: 'usher_store_up{job="usher",instance="a"}', values: 1x20}
      - {series: 'usher_store_up{job="usher",instance="b"}', values: 1x20}
      - {series: 'usher_store_up{job="staging",instance="c"}', values: 1x20}
      - {series: 'usher_gateways{job="usher",instance="a"}', values: 2x9 1x10}
      - {series: 'usher_gateways{job="usher",instance="b"}', values: 2x9 1x10}
      - {series: 'usher_gateways{job="staging",instance="c"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: UsherGatewaysApart}
      - eval_time: 16m
        alertname: UsherGatewaysApart
        exp_alerts:
          - exp_labels: {severity: warning, job: usher}
            exp_annotations:
              summary: Some gateways do not know of each other. Give them all the same PostgreSQL as `state`.

  - name: a refused configuration is mended at once on one gateway, and left on the other
    interval: 1m
    input_series:
      - {series: 'usher_config_reload_failed{job="usher",instance="a"}', values: 0 1x9}
      - {series: 'usher_config_reload_failed{job="usher",instance="b"}', values: 0 1 1 0x7}
    alert_rule_test:
      - {eval_time: 2m, alertname: UsherConfigReloadFailed}
      - eval_time: 7m
        alertname: UsherConfigReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning, job: usher, instance: a}
            exp_annotations:
              summary: Gateway a refused its new configuration. Run `usher check`, mend it, and send SIGHUP.
              description: The old configuration still serves, but a restart would read the new one.

  - name: one gateway runs out of connections, and the other has a single burst
    interval: 1m
    input_series:
      - {series: 'usher_max_connections{job="usher",instance="a"}', values: 1000x20}
      - {series: 'usher_max_connections{job="usher",instance="b"}', values: 1000x20}
      - {series: 'usher_connections{job="usher",instance="a"}', values: 500x4 950x15}
      - {series: 'usher_connections{job="usher",instance="b"}', values: 500 1000 700x18}
      - {series: 'usher_connections_refused_total{job="usher",instance="a"}', values: 0x9 10+10x10}
      - {series: 'usher_connections_refused_total{job="usher",instance="b"}', values: 0 50x19}
    alert_rule_test:
      - {eval_time: 10m, alertname: UsherConnectionsNearLimit}
      - eval_time: 16m
        alertname: UsherConnectionsNearLimit
        exp_alerts:
          - exp_labels: {severity: warning, job: usher, instance: a}
            exp_annotations:
              summary: Gateway a uses 95% of its connections. Raise the limit, or add a gateway.
      - {eval_time: 2m, alertname: UsherConnectionsRefused}
      - {eval_time: 4m, alertname: UsherConnectionsRefused}
      - eval_time: 16m
        alertname: UsherConnectionsRefused
        exp_alerts:
          - exp_labels: {severity: critical, job: usher, instance: a}
            exp_annotations:
              summary: Gateway a refuses connections. Find who holds them, raise the limit, or add a gateway.

  - name: pools without a ready worker, of which one has only scaled to zero
    interval: 1m
    input_series:
      - {series: 'usher_workers{job="usher",instance="a",endpoint="idle",state="ready"}', values: 0x10}
      - {series: 'usher_workers{job="usher",instance="a",endpoint="idle",state="unhealthy"}', values: 0x10}
      - {series: 'usher_workers{job="usher",instance="a",endpoint="sick",state="ready"}', values: 1x3 0x6}
      - {series: 'usher_workers{job="usher",instance="a",endpoint="sick",state="unhealthy"}', values: 1x3 2x6}
      - {series: 'usher_workers{job="usher",instance="a",endpoint="empty",state="ready"}', values: 0x10}
      - {series: 'usher_route_requests_total{job="usher",instance="a",endpoint="empty",outcome="no_workers"}', values: 0x3 5+5x6}
      - {series: 'usher_proxy_requests_total{job="usher",instance="a",endpoint="empty",outcome="no_workers"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 3m, alertname: UsherNoReadyWorkers}
      - eval_time: 8m
        alertname: UsherNoReadyWorkers
        exp_alerts:
          - exp_labels: {severity: critical, job: usher, endpoint: sick}
            exp_annotations:
              summary: Endpoint sick has no ready worker. Read why in `usher status`, and mend or start one.
          - exp_labels: {severity: critical, job: usher, endpoint: empty}
            exp_annotations:
              summary: Endpoint empty has no ready worker. Read why in `usher status`, and mend or start one.

  - name: unhealthy workers that both gateways see count once
    interval: 1m
    input_series:
      - {series: 'usher_workers{job="usher",instance="a",endpoint="llm",state="unhealthy"}', values: 1x4 0 2x14}
      - {series: 'usher_workers{job="usher",instance="b",endpoint="llm",state="unhealthy"}', values: 1x4 0 2x14}
    alert_rule_test:
      - {eval_time: 12m, alertname: UsherWorkersUnhealthy}
      - eval_time: 17m
        alertname: UsherWorkersUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, job: usher, endpoint: llm}
            exp_annotations:
              summary: Endpoint llm has unhealthy workers (2). Read why in `usher status`, and restart or remove them.

  - name: failures are a share of all gateways' requests, and a client that leaves is none
    interval: 1m
    input_series:
      - {series: 'usher_requests_total{job="usher",instance="a",endpoint="llm",outcome="completed"}', values: 0+70x40}
      - {series: 'usher_requests_total{job="usher",instance="a",endpoint="llm",outcome="cancelled"}', values: 0+20x40}
      - {series: 'usher_requests_total{job="usher",instance="b",endpoint="llm",outcome="failed"}', values: 0+1x20 30+10x19}
    alert_rule_test:
      - {eval_time: 20m, alertname: UsherRequestsFailing}
      - eval_time: 40m
        alertname: UsherRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, job: usher, endpoint: llm}
            exp_annotations:
              summary: Workers of llm fail 10% of their requests. Read the engines' logs, and drain those at fault.

  - name: refusals count over both doors, and callers over their own limit do not
    interval: 1m
    input_series:
      - {series: 'usher_route_requests_total{job="usher",instance="a",endpoint="llm",outcome="ok"}', values: 0+40x40}
      - {series: 'usher_proxy_requests_total{job="usher",instance="b",endpoint="llm",outcome="ok"}', values: 0+40x40}
      - {series: 'usher_proxy_requests_total{job="usher",instance="b",endpoint="llm",outcome="rate_limit_exceeded"}', values: 0+500x40}
      - {series: 'usher_route_requests_total{job="usher",instance="a",endpoint="llm",outcome="no_room"}', values: 0x20 10+10x19}
      - {series: 'usher_proxy_requests_total{job="usher",instance="b",endpoint="llm",outcome="no_room"}', values: 0x40}
      - {series: 'usher_proxy_requests_total{job="usher",instance="b",endpoint="llm",outcome="worker_busy"}', values: 0x20 10+10x19}
    alert_rule_test:
      - {eval_time: 20m, alertname: UsherRequestsRefused}
      - eval_time: 40m
        alertname: UsherRequestsRefused
        exp_alerts:
          - exp_labels: {severity: critical, job: usher, endpoint: llm}
            exp_annotations:
              summary: Endpoint llm has no room for 20% of its requests. Add workers, or limit the busiest key.

  - name: the queue is quick for 20 minutes, and then slow
    interval: 1m
    input_series:
      - {series: 'usher_queue_wait_seconds_bucket{job="usher",instance="a",endpoint="llm",le="2"}', values: 0+99x20 1980x24}
      - {series: 'usher_queue_wait_seconds_bucket{job="usher",instance="a",endpoint="llm",le="3"}', values: 0+100x45}
      - {series: 'usher_queue_wait_seconds_bucket{job="usher",instance="a",endpoint="llm",le="+Inf"}', values: 0+100x45}
    alert_rule_test:
      - {eval_time: 20m, alertname: UsherQueueSlow}
      - eval_time: 45m
        alertname: UsherQueueSlow
        exp_alerts:
          - exp_labels: {severity: warning, job: usher, endpoint: llm}
            exp_annotations:
              summary: Requests to llm wait 2.95s for a slot (p95). Add workers, or lower target_util.

  - name: first tokens are quick for 20 minutes, and then slow
    interval: 1m
    input_series:
      - {series: 'usher_time_to_first_token_seconds_bucket{job="usher",instance="a",endpoint="llm",le="5"}', values: 0+99x20 1980x24}
      - {series: 'usher_time_to_first_token_seconds_bucket{job="usher",instance="a",endpoint="llm",le="10"}', values: 0+100x45}
      - {series: 'usher_time_to_first_token_seconds_bucket{job="usher",instance="a",endpoint="llm",le="+Inf"}', values: 0+100x45}
    alert_rule_test:
      - {eval_time: 20m, alertname: UsherFirstTokenSlow}
      - eval_time: 45m
        alertname: UsherFirstTokenSlow
        exp_alerts:
          - exp_labels: {severity: warning, job: usher, endpoint: llm}
            exp_annotations:
              summary: The first token of llm takes 9.75s (p95). Look for a slow worker, or add workers.

  - name: one pool wakes from zero in 12 minutes, and another never does
    interval: 1m
    input_series:
      - {series: 'usher_workers{job="usher",instance="a",endpoint="large",state="ready"}', values: 0x12 1x7}
      - {series: 'usher_proxy_requests_total{job="usher",instance="a",endpoint="large",outcome="starting"}', values: 0+4x12 48x7}
      - {series: 'usher_workers{job="usher",instance="a",endpoint="stuck",state="ready"}', values: 0x20}
      - {series: 'usher_proxy_requests_total{job="usher",instance="a",endpoint="stuck",outcome="starting"}', values: 0+4x20}
    alert_rule_test:
      - {eval_time: 12m, alertname: UsherColdStartSlow}
      - {eval_time: 12m, alertname: UsherNoReadyWorkers}
      - eval_time: 16m
        alertname: UsherColdStartSlow
        exp_alerts:
          - exp_labels: {severity: critical, job: usher, endpoint: stuck}
            exp_annotations:
              summary: Callers have waited 15 minutes for a first worker of stuck. Check the provider and the engine's log.

  - name: a group's failures add up over a change of leader, and fade
    interval: 1m
    input_series:
      - {series: 'usher_group_failures_total{job="usher",instance="a",endpoint="llm",group="spot"}', values: 0x4 1x4 2 2 stale}
      - {series: 'usher_group_failures_total{job="usher",instance="b",endpoint="llm",group="spot"}', values: _x12 0 0 1 1 2x44}
    alert_rule_test:
      - {eval_time: 9m, alertname: UsherGroupFailing}
      - eval_time: 20m
        alertname: UsherGroupFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: usher, endpoint: llm, group: spot}
            exp_annotations:
              summary: Workers of group spot of llm keep failing to start. Read their last output in `usher status`.
      - {eval_time: 50m, alertname: UsherGroupFailing}

  - name: a halted rollout alerts at once, across a change of leader, until it is mended
    interval: 1m
    input_series:
      - {series: 'usher_rollout_halted{job="usher",instance="a",endpoint="llm",group="spot"}', values: 0x4 1x4 stale}
      - {series: 'usher_rollout_halted{job="usher",instance="b",endpoint="llm",group="spot"}', values: _x10 1x4 0x9}
      - {series: 'usher_rollout_halted{job="usher",instance="b",endpoint="llm",group="dear"}', values: _x10 0x14}
    alert_rule_test:
      - {eval_time: 4m, alertname: UsherRolloutHalted}
      - eval_time: 5m
        alertname: UsherRolloutHalted
        exp_alerts: &halted
          - exp_labels: {severity: warning, job: usher, endpoint: llm, group: spot}
            exp_annotations:
              summary: The new definition of group spot of llm has failed. Read why in `usher status`, and mend the config.
              description: The old workers go on serving. `usher rollout retry` tries the same definition again.
      - {eval_time: 12m, alertname: UsherRolloutHalted, exp_alerts: *halted}
      - {eval_time: 16m, alertname: UsherRolloutHalted}

  - name: a rollout that stays undecided alerts
    interval: 1m
    input_series:
      - {series: 'usher_rollout_undecided{job="usher",instance="a",endpoint="llm",group="spot"}', values: 1 1 0 1x9}
    alert_rule_test:
      - {eval_time: 7m, alertname: UsherRolloutUndecided}
      - eval_time: 9m
        alertname: UsherRolloutUndecided
        exp_alerts:
          - exp_labels: {severity: warning, job: usher, endpoint: llm, group: spot}
            exp_annotations:
              summary: The new definition of group spot of llm seems worse for some keys. Read `usher status`, and revert or accept it.

  - name: starting workers count as had, and a lack outlasts a change of leader
    interval: 1m
    input_series:
      - {series: 'usher_workers_wanted{job="usher",instance="a",endpoint="llm"}', values: 3x19 5x9 stale}
      - {series: 'usher_group_workers{job="usher",instance="a",endpoint="llm",group="spot",state="ready"}', values: 2x29 stale}
      - {series: 'usher_group_workers{job="usher",instance="a",endpoint="llm",group="dear",state="starting"}', values: 1x29 stale}
      - {series: 'usher_workers_wanted{job="usher",instance="b",endpoint="llm"}', values: _x29 5x11}
      - {series: 'usher_group_workers{job="usher",instance="b",endpoint="llm",group="spot",state="ready"}', values: _x29 2x11}
      - {series: 'usher_group_workers{job="usher",instance="b",endpoint="llm",group="dear",state="starting"}', values: _x29 1x11}
    alert_rule_test:
      - {eval_time: 19m, alertname: UsherScalingHeldBack}
      - eval_time: 36m
        alertname: UsherScalingHeldBack
        exp_alerts:
          - exp_labels: {severity: warning, job: usher, endpoint: llm}
            exp_annotations:
              summary: Endpoint llm lacks workers (2). Read in `usher status` which bound, budget or failure holds it back.

  - name: a budget alerts once from 80%, however many gateways show it
    interval: 1m
    input_series:
      - {series: 'usher_budget_used_ratio{job="usher",instance="a",scope="team",name="search",budget="dollars_per_month"}', values: 0.79 0.8}
      - {series: 'usher_budget_used_ratio{job="usher",instance="b",scope="team",name="search",budget="dollars_per_month"}', values: 0.79 0.8}
    alert_rule_test:
      - {eval_time: 0m, alertname: UsherBudgetNearlyUsed}
      - eval_time: 1m
        alertname: UsherBudgetNearlyUsed
        exp_alerts:
          - exp_labels: {severity: warning, job: usher, scope: team, name: search, budget: dollars_per_month}
            exp_annotations:
              summary: The team search has used 80% of its dollars_per_month. Raise it, or its requests get 429 from 100%.
