---
# Overrides for the neutron chart. Build the image with packaging/kolla/Dockerfile, on the one that
# the chart runs now.
images:
  tags:
    neutron_openvswitch_agent: IMAGE:TAG-agents
    neutron_dhcp: IMAGE:TAG-agents
pod:
  security_context:
    neutron_ovs_agent:
      container:
        neutron_ovs_agent:
          runAsUser: 0
    neutron_dhcp_agent:
      container:
        neutron_dhcp_agent:
          runAsUser: 0
