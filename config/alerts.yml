# Prometheus alert rules for usher. List this file under `rule_files`, and scrape every gateway's
# admin address in a job named "usher". Only the first two rules depend on that name. If you have
# several separate deployments, give each a job of its own. docs/monitoring.md describes the metrics.
#
# With several gateways, each one sees all workers, so the rules take the `max` of worker gauges.
# Each gateway counts only its own requests, so the rules sum counters. Only the leader (the gateway
# that scales the pool) has the scaling metrics.
#
# The latency thresholds are a starting point. Set them to what your clients expect.

groups:
  - name: usher-gateways
    rules:
      - alert: UsherDown
        expr: absent(up{job="usher"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No gateway can be scraped. Start one, or check the scrape job's name, address and admin token.

      - alert: UsherGatewayDown
        expr: up{job="usher"} == 0 and on (job) up{job="usher"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ $labels.instance }} is down while others serve. Read its log and restart it.

      - alert: UsherStoreDown
        expr: usher_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Gateway {{ $labels.instance }} cannot use its store. Check the database, or the disk's free space.
          description: Routing goes on, but keys cannot be changed. The dashboard shows the store's error.

      - alert: UsherNoLeader
        expr: max by (job) (usher_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway leads, so nothing scales. Check that the gateways reach PostgreSQL, and that all are scraped.

      # A gateway whose database is down cannot know of the others. This rule leaves such gateways
      # out, because UsherStoreDown already covers them.
      - alert: UsherGatewaysApart
        expr: min by (job) (usher_gateways and usher_store_up == 1) < count by (job) (usher_store_up == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some gateways do not know of each other. Give them all the same PostgreSQL as `state`.

      - alert: UsherConfigReloadFailed
        expr: usher_config_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ $labels.instance }} refused its new configuration. Run `usher check`, mend it, and send SIGHUP.
          description: The old configuration still serves, but a restart would read the new one.

      - alert: UsherConnectionsNearLimit
        expr: usher_connections / usher_max_connections > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ $labels.instance }} uses {{ $value | humanizePercentage }} of its connections. Raise the limit, or add a gateway.

      - alert: UsherConnectionsRefused
        expr: rate(usher_connections_refused_total[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Gateway {{ $labels.instance }} refuses connections. Find who holds them, raise the limit, or add a gateway.

  - name: usher-endpoints
    rules:
      # Calls a second to /route/ and to the proxy together, for the rules below.
      - record: job_endpoint_outcome:usher_calls:rate5m
        expr: |
          sum by (job, endpoint, outcome) (rate(usher_route_requests_total[5m]))
            + sum by (job, endpoint, outcome) (rate(usher_proxy_requests_total[5m]))
          or sum by (job, endpoint, outcome) (rate(usher_proxy_requests_total[5m]))

      # A pool that has scaled to zero also has no ready worker, and is fine. So this rule fires only
      # if a worker is unhealthy, or if requests are refused for lack of workers.
      - alert: UsherNoReadyWorkers
        expr: |
          max by (job, endpoint) (usher_workers{state="ready"}) == 0
          and on (job, endpoint) (
            usher_workers{state="unhealthy"} > 0 or job_endpoint_outcome:usher_calls:rate5m{outcome="no_workers"} > 0
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Endpoint {{ $labels.endpoint }} has no ready worker. Read why in `usher status`, and mend or start one.

      - alert: UsherWorkersUnhealthy
        expr: max by (job, endpoint) (usher_workers{state="unhealthy"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Endpoint {{ $labels.endpoint }} has unhealthy workers ({{ $value }}). Read why in `usher status`, and restart or remove them.

      - alert: UsherRequestsFailing
        expr: |
          sum by (job, endpoint) (rate(usher_requests_total{outcome=~"failed|stalled"}[5m]))
            / sum by (job, endpoint) (rate(usher_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Workers of {{ $labels.endpoint }} fail {{ $value | humanizePercentage }} of their requests. Read the engines' logs, and drain those at fault.

      # Errors that are the client's own fault are left out of both sides of the ratio.
      - alert: UsherRequestsRefused
        expr: |
          sum by (job, endpoint) (job_endpoint_outcome:usher_calls:rate5m{outcome=~"no_room|no_workers|worker_busy"})
            / sum by (job, endpoint) (job_endpoint_outcome:usher_calls:rate5m{outcome=~"ok|no_room|no_workers|worker_busy"})
            > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Endpoint {{ $labels.endpoint }} has no room for {{ $value | humanizePercentage }} of its requests. Add workers, or limit the busiest key.

      - alert: UsherQueueSlow
        expr: histogram_quantile(0.95, sum by (job, endpoint, le) (rate(usher_queue_wait_seconds_bucket[5m]))) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests to {{ $labels.endpoint }} wait {{ $value | humanizeDuration }} for a slot (p95). Add workers, or lower target_util.

      - alert: UsherFirstTokenSlow
        expr: histogram_quantile(0.95, sum by (job, endpoint, le) (rate(usher_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The first token of {{ $labels.endpoint }} takes {{ $value | humanizeDuration }} (p95). Look for a slow worker, or add workers.

      - alert: UsherColdStartSlow
        expr: |
          max by (job, endpoint) (usher_workers{state="ready"}) == 0
          and on (job, endpoint) job_endpoint_outcome:usher_calls:rate5m{outcome="starting"} > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Callers have waited 15 minutes for a first worker of {{ $labels.endpoint }}. Check the provider and the engine's log.

      - alert: UsherGroupFailing
        expr: sum by (job, endpoint, group) (increase(usher_group_failures_total[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: Workers of group {{ $labels.group }} of {{ $labels.endpoint }} keep failing to start. Read their last output in `usher status`.

      - alert: UsherRolloutHalted
        expr: max by (job, endpoint, group) (usher_rollout_halted) == 1
        labels: {severity: warning}
        annotations:
          summary: The new definition of group {{ $labels.group }} of {{ $labels.endpoint }} has failed. Read why in `usher status`, and mend the config.
          description: The old workers go on serving. `usher rollout retry` tries the same definition again.

      - alert: UsherRolloutUndecided
        expr: max by (job, endpoint, group) (usher_rollout_undecided) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The new definition of group {{ $labels.group }} of {{ $labels.endpoint }} seems worse for some keys. Read `usher status`, and revert or accept it.

      - alert: UsherScalingHeldBack
        expr: |
          max by (job, endpoint) (usher_workers_wanted)
            - sum by (job, endpoint) (max by (job, endpoint, group, state) (usher_group_workers{state=~"starting|ready"})) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Endpoint {{ $labels.endpoint }} lacks workers ({{ $value }}). Read in `usher status` which bound, budget or failure holds it back.

      - alert: UsherBudgetNearlyUsed
        expr: max by (job, scope, name, budget) (usher_budget_used_ratio) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.scope }} {{ $labels.name }} has used {{ $value | humanizePercentage }} of its {{ $labels.budget }}. Raise it, or its requests get 429 from 100%.
