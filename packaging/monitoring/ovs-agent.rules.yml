---
# Alerts for ovs-agent. List this file under `rule_files` in prometheus.yml.
groups:
  - name: neutron-ovs-agent
    rules:
      - alert: NeutronOvsAgentDown
        expr: >-
          up == 0 and on (job, instance)
          (up{job="neutron-ovs-agent"} or present_over_time(neutron_ovs_agent_build_info[1d]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The agent does not answer
          description: Traffic goes on, but nothing changes on this host. Run `ovs-agent status`.
      - alert: NeutronOvsAgentStuck
        expr: neutron_ovs_agent_check_failing{check="loop"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The agent's main loop is stuck
          description: Run `ovs-agent bundle`, and then restart the agent. Traffic goes on meanwhile.
      - alert: NeutronOvsAgentNotReady
        expr: neutron_ovs_agent_check_failing{check!~"loop|saved_state|uplinks|underlay"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A check of the agent fails
          description: The check is {{ $labels.check }}. `ovs-agent status` gives the cause.
      - alert: NeutronOvsAgentOnSavedState
        expr: neutron_ovs_agent_saved_state_age_seconds and neutron_ovs_agent_saved_state_in_use == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent works from saved state
          description: It has not heard from the server, and its state is {{ $value | humanizeDuration }} old. Run `ovs-agent status`.
      - alert: NeutronOvsAgentMissesChanges
        expr: increase(neutron_ovs_agent_missed_changes_total[1h]) > 5
        labels: {severity: warning}
        annotations:
          summary: Notifications do not reach the agent
          description: The broker loses messages, or the server is far behind with them.
      - alert: NeutronOvsAgentReconnects
        expr: increase(neutron_ovs_agent_reconnects_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: The agent keeps losing a connection
          description: It is the one to the {{ $labels.peer }}. The agent's log gives each cause.
      - alert: NeutronOvsAgentBacklog
        expr: neutron_ovs_agent_queue_depth > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Work has piled up in the agent
          description: The queue is {{ $labels.queue }}. See whether neutron_ovs_agent_rpc_seconds shows a slow server.
      - alert: NeutronOvsAgentUplinkLost
        expr: neutron_ovs_agent_uplink_lost > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A physical bridge has no working uplink
          description: The networks on {{ $labels.bridge }} are cut off. Run `ovs-agent status`.
      - alert: NeutronOvsAgentUnderlayLost
        expr: neutron_ovs_agent_underlay_lost > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The tunnels' device is down or gone
          description: Tunnelled networks are cut off. Run `ovs-agent status`.
      - alert: NeutronOvsAgentNetworksCutOff
        expr: neutron_ovs_agent_networks{state="cut_off"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Networks have lost their bridge
          description: "`ovs-agent status` names the bridge."
      - alert: NeutronOvsAgentMtuTooSmall
        expr: neutron_ovs_agent_oversized_networks > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Networks' largest packets do not fit the wire
          description: "`ovs-agent status` names the networks, and what each lacks."
      - alert: NeutronOvsAgentPortsNotWired
        expr: neutron_ovs_agent_ports{state=~"failed|waiting"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Ports that should work do not
          description: Run `ovs-agent ports --state {{ $labels.state }}`.
      - alert: NeutronOvsAgentSlowWiring
        expr: histogram_quantile(0.9, rate(neutron_ovs_agent_plug_to_wired_seconds_bucket[15m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: New ports take over 5 s to work
          description: Compare neutron_ovs_agent_rpc_seconds with neutron_ovs_agent_pass_seconds.
      - alert: NeutronOvsAgentRepairs
        expr: increase(neutron_ovs_agent_repairs_total[1h]) > 3
        labels: {severity: warning}
        annotations:
          summary: Something else keeps changing the agent's work
          description: The agent repairs {{ $labels.kind }}. Find what else writes to the switch or iptables.
      - alert: NeutronOvsAgentRefusesConnections
        expr: increase(neutron_ovs_agent_refused_connections_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A network has filled its share of the connection tracker
          description: "`ovs-agent status` names the network."
      - alert: NeutronOvsAgentRecomputeDiffers
        expr: increase(neutron_ovs_agent_recompute_differences_total[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: The agent has corrected a fault of its own
          description: Please report it, with the archive from `ovs-agent bundle`.
