---
# Copy to /etc/kolla/globals.d/neutron-agents.yml, or to a host's variables to swap that host alone.
neutron_openvswitch_agent_tag: "{{ neutron_tag }}-agents"
neutron_dhcp_agent_tag: "{{ neutron_tag }}-agents"
