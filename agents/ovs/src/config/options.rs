//! The options that only this agent reads, as they stand in the files.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::{NonZeroU16, NonZeroUsize};
use std::time::Duration;

use agent_runtime::{Declaration, Options, Program, Unsupported};
use neutron_types::TunnelType;

use crate::features::EXTENSIONS;

/// The options of the agent and its own extensions, for a [`Program`] that has others too.
pub const OPTIONS: &[Declaration] = &{
    let mut all = [AgentOptions::DECLARED[0]; count()];
    let (head, mut rest) = all.split_at_mut(AgentOptions::DECLARED.len());
    head.copy_from_slice(AgentOptions::DECLARED);
    let mut offers = EXTENSIONS;
    while let [offer, others @ ..] = offers {
        let (head, tail) = rest.split_at_mut(offer.options.len());
        head.copy_from_slice(offer.options);
        (rest, offers) = (tail, others);
    }
    all
};

const fn count() -> usize {
    let (mut count, mut offers) = (AgentOptions::DECLARED.len(), EXTENSIONS);
    while let [offer, others @ ..] = offers {
        (count, offers) = (count + offer.options.len(), others);
    }
    count
}

/// The agent's name and options, for [`agent_runtime::run`].
pub const PROGRAM: Program = Program::new("neutron-openvswitch-agent", &[OPTIONS])
    .with_usual_file("plugins/ml2/openvswitch_agent.ini")
    .with_unsupported(&[
        Unsupported::ignored("ovs", "enable_tunneling", "tunnel_types turns tunnels on"),
        Unsupported::ignored("agent", "prevent_arp_spoofing", "each port's port security decides"),
    ]);

agent_runtime::options! {
    pub(crate) struct AgentOptions {
        DEFAULT {
            /// The most ports in one status report.
            rpc_resources_processing_step: NonZeroUsize = 20,
        }
        ovs {
            /// The bridge that holds the tunnel ports.
            tunnel_bridge: String = "br-tun",
            /// The integration bridge's end of the patch to the tunnel bridge.
            int_peer_patch_port: String = "patch-tun",
            /// The tunnel bridge's end of that patch.
            tun_peer_patch_port: String = "patch-int",
            /// This host's tunnel endpoint, IPv4 or IPv6. It must be on an interface.
            local_ip: Option<IpAddr>,
            /// The bridge for each physical network. The bridges must exist.
            bridge_mappings: BTreeMap<String, String>,
            /// Link physical bridges by veth pairs instead of patch ports.
            use_veth_interconnection: bool = false,
            /// Where vhost-user sockets are. It is only reported to the server.
            vhostuser_socket_dir: String = "/var/run/openvswitch",
            /// How many MAC addresses each bridge may learn, in its own table and as flows.
            bridge_mac_table_size: u32 = 50000,
            /// The address that the switch's controller connections are accepted on.
            of_listen_address: IpAddr = "127.0.0.1",
            /// The port that they are accepted on.
            of_listen_port: NonZeroU16 = 6633,
            /// How long the switch may leave a request or a probe unanswered. It is capped at 30 s.
            of_request_timeout: Duration = 300,
            /// The silence after which either end probes an OpenFlow connection.
            of_inactivity_probe: Duration = 10,
            /// Send multicast on the integration bridge only to ports that joined its group.
            igmp_snooping_enable: bool = false,
            /// Send all multicast to the other bridges too. Unset is `false`, except where Neutron 23 or older set up snooping.
            igmp_flood: Option<bool>,
            /// Send membership reports to the other bridges.
            igmp_flood_reports: bool = true,
            /// Flood multicast whose group has no members. Unset is `false`, with the same exception.
            igmp_flood_unregistered: Option<bool>,
            /// Wire trunks and their subports.
            trunk_enabled: bool = true,
        }
        agent {
            /// The overlays to carry: any of `vxlan`, `gre` and `geneve`.
            tunnel_types: Vec<TunnelType>,
            /// The UDP port of VXLAN.
            vxlan_udp_port: NonZeroU16 = 4789,
            /// Take tunnel peers and remote ports from the server's l2population driver.
            l2_population: bool = false,
            /// Answer ARP for remote ports on this host. It needs `l2_population`.
            arp_responder: bool = false,
            /// Set Don't Fragment on tunnel packets.
            dont_fragment: bool = true,
            /// Give tunnel packets a checksum.
            tunnel_csum: bool = false,
            /// The DSCP of tunnel packets, from 0 to 63.
            dscp: Option<u8>,
            /// Copy each packet's DSCP to its tunnel packet. It overrides `dscp`.
            dscp_inherit: bool = false,
            /// The MTU of the veth pairs under `use_veth_interconnection`.
            veth_mtu: Option<u32> = 9000,
            /// Serve distributed routers. With tunnels it needs `l2_population`.
            enable_distributed_routing: bool = false,
            /// The extensions to run.
            extensions: Vec<String>,
            /// Run on a smart NIC, and plug the representors of the bare-metal ports that are bound to it.
            baremetal_smartnic: bool = false,
            /// Send a port's unicast straight to its destination or uplink, never flooding it.
            explicitly_egress_direct: bool = false,
            /// Delete every flow at start. It cuts traffic until the first sync.
            drop_flows_on_start: bool = false,
            /// Wake when the switch changes, instead of every `polling_interval`.
            minimize_polling: bool = true,
            /// The time between scans of the switch, whenever it is not being monitored.
            polling_interval: Duration = 2,
            /// The longest wait before a lost monitor of the switch's database is started again.
            ovsdb_monitor_respawn_interval: Duration = 30,
            /// The longest that the agent takes to stop.
            quitting_rpc_timeout: Duration = 10,
        }
        securitygroup {
            /// `openvswitch`, `iptables_hybrid` or `noop`, or the class path of one. Unset is `noop`, but is refused on a host with filtered ports.
            firewall_driver: Option<String>,
            /// Apply security groups. Without them, only spoofing is prevented.
            enable_security_group: bool = true,
            /// Keep remote groups in ipsets, under `iptables_hybrid`.
            enable_ipset: bool = true,
            /// More Ethernet types, in hex, that the firewall lets through.
            permitted_ethertypes: Vec<String>,
            /// Under `openvswitch`, apply ingress rules to broadcast, multicast and unknown unicast too. Upstream's agent does not.
            filter_flooded_traffic: bool = true,
            /// Keep the headers of each port's latest drops, for `drops`. Without them drops are still counted, and a NIC can offload them.
            sample_drops: bool = true,
        }
        ovs {
            /// The bandwidth to offer, in kbit/s, as `bridge:egress:ingress`.
            resource_provider_bandwidths: Vec<String>,
            /// The inventory settings of that bandwidth.
            resource_provider_inventory_defaults: BTreeMap<String, String>
                = "allocation_ratio:1.0,min_unit:1,step_size:1,reserved:0",
            /// The packet rate to offer, in kpps, as `hypervisor:egress:ingress`.
            resource_provider_packet_processing_with_direction: Vec<String>,
            /// The packet rate to offer when directions share it, as `hypervisor:rate`.
            resource_provider_packet_processing_without_direction: Vec<String>,
            /// The inventory settings of that packet rate.
            resource_provider_packet_processing_inventory_defaults: BTreeMap<String, String>
                = "allocation_ratio:1.0,min_unit:1,step_size:1,reserved:0",
            /// The hypervisor that each bridge belongs to.
            resource_provider_hypervisors: BTreeMap<String, String>,
            /// The hypervisor of any other bridge. Unset is the host's fully qualified name.
            resource_provider_default_hypervisor: Option<String>,
        }
        ml2 {
            /// The name that stands for tunnel networks among the bridges of the `resource_provider_*` options.
            tunnelled_network_rp_name: String = "rp_tunnelled",
        }
    }
}
