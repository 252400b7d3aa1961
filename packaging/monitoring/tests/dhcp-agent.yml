---
# For `promtool test rules`. Each alert must fire for the instance `bad`, and for no other.
rule_files: [../dhcp-agent.rules.yml]
tests:
  - name: NeutronDhcpAgentDown
    interval: 1m
    input_series:
      - {series: 'up{instance="bad"}', values: 1 1 0x30}
      - {series: 'neutron_dhcp_agent_build_info{instance="bad"}', values: 1 1 stale}
      - {series: 'up{instance="good"}', values: 1x5 0 1x25}
      - {series: 'neutron_dhcp_agent_build_info{instance="good"}', values: 1x30}
      - {series: 'up{instance="unrelated"}', values: 0x30}
      - {series: 'up{job="neutron-dhcp-agent",instance="bad"}', values: 0x30}
    alert_rule_test:
      - alertname: NeutronDhcpAgentDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: The agent does not answer
              description: Traffic goes on, but nothing changes on this host. Run `dhcp-agent status`.
          - exp_labels: {instance: bad, severity: critical, job: neutron-dhcp-agent}
            exp_annotations:
              summary: The agent does not answer
              description: Traffic goes on, but nothing changes on this host. Run `dhcp-agent status`.
  - name: NeutronDhcpAgentStuck
    interval: 1m
    input_series:
      - {series: 'neutron_dhcp_agent_check_failing{check="loop",instance="bad"}', values: 1x30}
      - {series: 'neutron_dhcp_agent_check_failing{check="loop",instance="good"}', values: _x9 1 stale}
    alert_rule_test:
      - alertname: NeutronDhcpAgentStuck
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, check: loop}
            exp_annotations:
              summary: The agent's main loop is stuck
              description: Run `dhcp-agent bundle`, and then restart the agent. Traffic goes on meanwhile.
  - name: NeutronDhcpAgentNotReady
    interval: 1m
    input_series:
      - {series: 'neutron_dhcp_agent_check_failing{check="broker",instance="bad"}', values: 1x30}
      - {series: 'neutron_dhcp_agent_check_failing{check="broker",instance="good"}', values: 0x7 1x3}
      - {series: 'neutron_dhcp_agent_check_failing{check="saved_state",instance="good"}', values: 1x30}
      - {series: 'neutron_dhcp_agent_check_failing{check="admin_state",instance="good"}', values: 1x30}
    alert_rule_test:
      - alertname: NeutronDhcpAgentNotReady
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, check: broker}
            exp_annotations:
              summary: A check of the agent fails
              description: The check is broker. `dhcp-agent status` gives the cause.
  - name: NeutronDhcpAgentDisabled
    interval: 1m
    input_series:
      - {series: 'neutron_dhcp_agent_check_failing{check="admin_state",instance="bad"}', values: 1x30}
      - {series: 'neutron_dhcp_agent_check_failing{check="admin_state",instance="good"}', values: 1x3 0x27}
      - {series: 'neutron_dhcp_agent_check_failing{check="broker",instance="good"}', values: 1x30}
    alert_rule_test:
      - alertname: NeutronDhcpAgentDisabled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, check: admin_state}
            exp_annotations:
              summary: The agent is disabled, and serves no network
              description: Unless that is meant, run `openstack network agent set --enable` for it.
  - name: NeutronDhcpAgentOnSavedState
    interval: 1m
    input_series:
      - {series: 'neutron_dhcp_agent_saved_state_in_use{instance="bad"}', values: 1x30}
      - {series: 'neutron_dhcp_agent_saved_state_age_seconds{instance="bad"}', values: 0+60x30}
      - {series: 'neutron_dhcp_agent_saved_state_in_use{instance="good"}', values: 1x3 0x27}
      - {series: 'neutron_dhcp_agent_saved_state_age_seconds{instance="good"}', values: 0+60x3 0x27}
    alert_rule_test:
      - alertname: NeutronDhcpAgentOnSavedState
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The agent works from saved state
              description: It has not heard from the server, and its state is 10m 0s old. Run `dhcp-agent status`.
  - name: NeutronDhcpAgentMissesChanges
    interval: 1m
    input_series:
      - {series: 'neutron_dhcp_agent_missed_changes_total{instance="bad"}', values: 0+1x60}
      - {series: 'neutron_dhcp_agent_missed_changes_total{instance="good"}', values: 20x30 22x30}
    alert_rule_test:
      - alertname: NeutronDhcpAgentMissesChanges
        eval_time: 60m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Notifications do not reach the agent
              description: The broker loses messages, or the server is far behind with them.
  - name: NeutronDhcpAgentReconnects
    interval: 1m
    input_series:
      - {series: 'neutron_dhcp_agent_reconnects_total{peer="broker",instance="bad"}', values: 0+1x30}
      - {series: 'neutron_dhcp_agent_reconnects_total{peer="broker",instance="good"}', values: 20x15 22x15}
    alert_rule_test:
      - alertname: NeutronDhcpAgentReconnects
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, peer: broker}
            exp_annotations:
              summary: The agent keeps losing a connection
              description: It is the one to the broker. The agent's log gives each cause.
  - name: NeutronDhcpAgentBacklog
    interval: 1m
    input_series:
      - {series: 'neutron_dhcp_agent_queue_depth{queue="networks",instance="bad"}', values: 500x30}
      - {series: 'neutron_dhcp_agent_queue_depth{queue="networks",instance="good"}', values: 500x10 0x20}
    alert_rule_test:
      - alertname: NeutronDhcpAgentBacklog
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, queue: networks}
            exp_annotations:
              summary: Work has piled up in the agent
              description: The queue is networks. See whether neutron_dhcp_agent_rpc_seconds shows a slow server.
  - name: NeutronDhcpAgentNetworksFailing
    interval: 1m
    input_series:
      - {series: 'neutron_dhcp_agent_networks{state="failing",instance="bad"}', values: 1x30}
      - {series: 'neutron_dhcp_agent_networks{state="failing",instance="good"}', values: 0x19 1}
    alert_rule_test:
      - alertname: NeutronDhcpAgentNetworksFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, state: failing}
            exp_annotations:
              summary: Networks are not served in full
              description: "`dhcp-agent networks` gives each cause."
  - name: NeutronDhcpAgentChildrenDie
    interval: 1m
    input_series:
      - {series: 'neutron_dhcp_agent_child_restarts_total{instance="bad"}', values: 0+1x30}
      - {series: 'neutron_dhcp_agent_child_restarts_total{instance="good"}', values: 9x15 10x15}
    alert_rule_test:
      - alertname: NeutronDhcpAgentChildrenDie
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: A dnsmasq or haproxy keeps dying
              description: The agent's log names the network.
