---
# Alerts for dhcp-agent. List this file under `rule_files` in prometheus.yml.
groups:
  - name: neutron-dhcp-agent
    rules:
      - alert: NeutronDhcpAgentDown
        expr: >-
          up == 0 and on (job, instance)
          (up{job="neutron-dhcp-agent"} or present_over_time(neutron_dhcp_agent_build_info[1d]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The agent does not answer
          description: Traffic goes on, but nothing changes on this host. Run `dhcp-agent status`.
      - alert: NeutronDhcpAgentStuck
        expr: neutron_dhcp_agent_check_failing{check="loop"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The agent's main loop is stuck
          description: Run `dhcp-agent bundle`, and then restart the agent. Traffic goes on meanwhile.
      - alert: NeutronDhcpAgentNotReady
        expr: neutron_dhcp_agent_check_failing{check!~"loop|saved_state|admin_state"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A check of the agent fails
          description: The check is {{ $labels.check }}. `dhcp-agent status` gives the cause.
      - alert: NeutronDhcpAgentDisabled
        expr: neutron_dhcp_agent_check_failing{check="admin_state"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent is disabled, and serves no network
          description: Unless that is meant, run `openstack network agent set --enable` for it.
      - alert: NeutronDhcpAgentOnSavedState
        expr: neutron_dhcp_agent_saved_state_age_seconds and neutron_dhcp_agent_saved_state_in_use == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent works from saved state
          description: It has not heard from the server, and its state is {{ $value | humanizeDuration }} old. Run `dhcp-agent status`.
      - alert: NeutronDhcpAgentMissesChanges
        expr: increase(neutron_dhcp_agent_missed_changes_total[1h]) > 5
        labels: {severity: warning}
        annotations:
          summary: Notifications do not reach the agent
          description: The broker loses messages, or the server is far behind with them.
      - alert: NeutronDhcpAgentReconnects
        expr: increase(neutron_dhcp_agent_reconnects_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: The agent keeps losing a connection
          description: It is the one to the {{ $labels.peer }}. The agent's log gives each cause.
      - alert: NeutronDhcpAgentBacklog
        expr: neutron_dhcp_agent_queue_depth > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Work has piled up in the agent
          description: The queue is {{ $labels.queue }}. See whether neutron_dhcp_agent_rpc_seconds shows a slow server.
      - alert: NeutronDhcpAgentNetworksFailing
        expr: neutron_dhcp_agent_networks{state="failing"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Networks are not served in full
          description: "`dhcp-agent networks` gives each cause."
      - alert: NeutronDhcpAgentChildrenDie
        expr: increase(neutron_dhcp_agent_child_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: A dnsmasq or haproxy keeps dying
          description: The agent's log names the network.
