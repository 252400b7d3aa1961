---
# For `promtool test rules`. Each alert must fire for the instance `bad`, and for no other.
rule_files: [../ovs-agent.rules.yml]
tests:
  - name: NeutronOvsAgentDown
    interval: 1m
    input_series:
      - {series: 'up{instance="bad"}', values: 1 1 0x30}
      - {series: 'neutron_ovs_agent_build_info{instance="bad"}', values: 1 1 stale}
      - {series: 'up{instance="good"}', values: 1x5 0 1x25}
      - {series: 'neutron_ovs_agent_build_info{instance="good"}', values: 1x30}
      - {series: 'up{instance="unrelated"}', values: 0x30}
      - {series: 'up{job="neutron-ovs-agent",instance="bad"}', values: 0x30}
    alert_rule_test:
      - alertname: NeutronOvsAgentDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: The agent does not answer
              description: Traffic goes on, but nothing changes on this host. Run `ovs-agent status`.
          - exp_labels: {instance: bad, severity: critical, job: neutron-ovs-agent}
            exp_annotations:
              summary: The agent does not answer
              description: Traffic goes on, but nothing changes on this host. Run `ovs-agent status`.
  - name: NeutronOvsAgentStuck
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_check_failing{check="loop",instance="bad"}', values: 1x30}
      - {series: 'neutron_ovs_agent_check_failing{check="loop",instance="good"}', values: _x9 1 stale}
    alert_rule_test:
      - alertname: NeutronOvsAgentStuck
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, check: loop}
            exp_annotations:
              summary: The agent's main loop is stuck
              description: Run `ovs-agent bundle`, and then restart the agent. Traffic goes on meanwhile.
  - name: NeutronOvsAgentNotReady
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_check_failing{check="broker",instance="bad"}', values: 1x30}
      - {series: 'neutron_ovs_agent_check_failing{check="broker",instance="good"}', values: 0x7 1x3}
      - {series: 'neutron_ovs_agent_check_failing{check="saved_state",instance="good"}', values: 1x30}
    alert_rule_test:
      - alertname: NeutronOvsAgentNotReady
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, check: broker}
            exp_annotations:
              summary: A check of the agent fails
              description: The check is broker. `ovs-agent status` gives the cause.
  - name: NeutronOvsAgentOnSavedState
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_saved_state_in_use{instance="bad"}', values: 1x30}
      - {series: 'neutron_ovs_agent_saved_state_age_seconds{instance="bad"}', values: 0+60x30}
      - {series: 'neutron_ovs_agent_saved_state_in_use{instance="good"}', values: 1x3 0x27}
      - {series: 'neutron_ovs_agent_saved_state_age_seconds{instance="good"}', values: 0+60x3 0x27}
    alert_rule_test:
      - alertname: NeutronOvsAgentOnSavedState
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The agent works from saved state
              description: It has not heard from the server, and its state is 10m 0s old. Run `ovs-agent status`.
  - name: NeutronOvsAgentMissesChanges
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_missed_changes_total{instance="bad"}', values: 0+1x60}
      - {series: 'neutron_ovs_agent_missed_changes_total{instance="good"}', values: 20x30 22x30}
    alert_rule_test:
      - alertname: NeutronOvsAgentMissesChanges
        eval_time: 60m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Notifications do not reach the agent
              description: The broker loses messages, or the server is far behind with them.
  - name: NeutronOvsAgentReconnects
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_reconnects_total{peer="broker",instance="bad"}', values: 0+1x30}
      - {series: 'neutron_ovs_agent_reconnects_total{peer="broker",instance="good"}', values: 20x15 22x15}
    alert_rule_test:
      - alertname: NeutronOvsAgentReconnects
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, peer: broker}
            exp_annotations:
              summary: The agent keeps losing a connection
              description: It is the one to the broker. The agent's log gives each cause.
  - name: NeutronOvsAgentBacklog
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_queue_depth{queue="calls",instance="bad"}', values: 500x30}
      - {series: 'neutron_ovs_agent_queue_depth{queue="calls",instance="good"}', values: 500x10 0x20}
    alert_rule_test:
      - alertname: NeutronOvsAgentBacklog
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, queue: calls}
            exp_annotations:
              summary: Work has piled up in the agent
              description: The queue is calls. See whether neutron_ovs_agent_rpc_seconds shows a slow server.
  - name: NeutronOvsAgentUplinkLost
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_uplink_lost{bridge="br-ex",instance="bad"}', values: 1x30}
      - {series: 'neutron_ovs_agent_uplink_lost{bridge="br-ex",instance="good"}', values: 0x19 1}
    alert_rule_test:
      - alertname: NeutronOvsAgentUplinkLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, bridge: br-ex}
            exp_annotations:
              summary: A physical bridge has no working uplink
              description: The networks on br-ex are cut off. Run `ovs-agent status`.
  - name: NeutronOvsAgentUnderlayLost
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_underlay_lost{instance="bad"}', values: 1x30}
      - {series: 'neutron_ovs_agent_underlay_lost{instance="good"}', values: 0x19 1}
    alert_rule_test:
      - alertname: NeutronOvsAgentUnderlayLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: The tunnels' device is down or gone
              description: Tunnelled networks are cut off. Run `ovs-agent status`.
  - name: NeutronOvsAgentNetworksCutOff
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_networks{state="cut_off",instance="bad"}', values: 1x30}
      - {series: 'neutron_ovs_agent_networks{state="cut_off",instance="good"}', values: 0x19 1}
    alert_rule_test:
      - alertname: NeutronOvsAgentNetworksCutOff
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, state: cut_off}
            exp_annotations:
              summary: Networks have lost their bridge
              description: "`ovs-agent status` names the bridge."
  - name: NeutronOvsAgentMtuTooSmall
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_oversized_networks{instance="bad"}', values: 1x30}
      - {series: 'neutron_ovs_agent_oversized_networks{instance="good"}', values: 0x19 1}
    alert_rule_test:
      - alertname: NeutronOvsAgentMtuTooSmall
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Networks' largest packets do not fit the wire
              description: "`ovs-agent status` names the networks, and what each lacks."
  - name: NeutronOvsAgentPortsNotWired
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_ports{state="failed",instance="bad"}', values: 1x30}
      - {series: 'neutron_ovs_agent_ports{state="failed",instance="good"}', values: 0x19 1}
    alert_rule_test:
      - alertname: NeutronOvsAgentPortsNotWired
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, state: failed}
            exp_annotations:
              summary: Ports that should work do not
              description: Run `ovs-agent ports --state failed`.
  - name: NeutronOvsAgentSlowWiring
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_plug_to_wired_seconds_bucket{le="0.512",instance="bad"}', values: 0x60}
      - {series: 'neutron_ovs_agent_plug_to_wired_seconds_bucket{le="4.096",instance="bad"}', values: 0x60}
      - {series: 'neutron_ovs_agent_plug_to_wired_seconds_bucket{le="8.192",instance="bad"}', values: 0+10x60}
      - {series: 'neutron_ovs_agent_plug_to_wired_seconds_bucket{le="+Inf",instance="bad"}', values: 0+10x60}
      - {series: 'neutron_ovs_agent_plug_to_wired_seconds_bucket{le="0.512",instance="good"}', values: 0+10x60}
      - {series: 'neutron_ovs_agent_plug_to_wired_seconds_bucket{le="4.096",instance="good"}', values: 0+10x60}
      - {series: 'neutron_ovs_agent_plug_to_wired_seconds_bucket{le="8.192",instance="good"}', values: 0+10x60}
      - {series: 'neutron_ovs_agent_plug_to_wired_seconds_bucket{le="+Inf",instance="good"}', values: 0+10x60}
    alert_rule_test:
      - alertname: NeutronOvsAgentSlowWiring
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: New ports take over 5 s to work
              description: Compare neutron_ovs_agent_rpc_seconds with neutron_ovs_agent_pass_seconds.
  - name: NeutronOvsAgentRepairs
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_repairs_total{kind="flows",instance="bad"}', values: 0+1x60}
      - {series: 'neutron_ovs_agent_repairs_total{kind="flows",instance="good"}', values: 9x30 10x30}
    alert_rule_test:
      - alertname: NeutronOvsAgentRepairs
        eval_time: 60m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, kind: flows}
            exp_annotations:
              summary: Something else keeps changing the agent's work
              description: The agent repairs flows. Find what else writes to the switch or iptables.
  - name: NeutronOvsAgentRefusesConnections
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_refused_connections_total{instance="bad"}', values: 0x15 3x15}
      - {series: 'neutron_ovs_agent_refused_connections_total{instance="good"}', values: 0 3x30}
    alert_rule_test:
      - alertname: NeutronOvsAgentRefusesConnections
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: A network has filled its share of the connection tracker
              description: "`ovs-agent status` names the network."
  - name: NeutronOvsAgentRecomputeDiffers
    interval: 1m
    input_series:
      - {series: 'neutron_ovs_agent_recompute_differences_total{instance="bad"}', values: 0x15 1x15}
      - {series: 'neutron_ovs_agent_recompute_differences_total{instance="good"}', values: 0x30}
    alert_rule_test:
      - alertname: NeutronOvsAgentRecomputeDiffers
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: info}
            exp_annotations:
              summary: The agent has corrected a fault of its own
              description: Please report it, with the archive from `ovs-agent bundle`.
