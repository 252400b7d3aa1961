//! One side's guests and policy, and what their traffic costs its switch.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use fastrand::Rng;
use neutron_lab::wire::{Wire, mac_bytes};
use neutron_lab::{Guest, Switch, Vm, eventually, id};
use serde_json::{Value, json};

use super::frame::Protocol;
use super::generator::{End, Generator, Tally};
use crate::ovs::crowd::ranges_group;
use crate::report::progress;
use crate::subject::{SETTLED, Subject};
use crate::usage;

/// Open to the world, for TCP and UDP.
pub(super) const OPEN_PORT: u16 = 443;
/// Open only to the members of the server's group.
const MEMBERS_PORT: u16 = 15432;
const OUTSIDE_ADDRESSES: usize = 4096;
const MEMBER_ADDRESSES: usize = 100;
/// Long enough for an exchange to pass, and for its flows to be cached.
const TRIAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub(super) enum Origin {
    /// A port without port security, which stands for a router and all that is behind it.
    Outside,
    /// A port with many addresses, in a group that the server's rules name as their remote.
    Member,
}

/// One sample.
pub(super) struct Run {
    pub(super) tally: Tally,
    /// The datapath's look-ups for each packet.
    pub(super) passes: f64,
    pub(super) upcalls: f64,
    pub(super) flows: f64,
    /// The share of the time that the switch's forwarding thread ran.
    pub(super) load: f64,
}

pub(super) struct Site {
    server: Vm,
    router: Vm,
    member: Vm,
    subject: Subject,
}

impl Site {
    /// Makes the guests, and shows that policy is in force. They configure no address, so their own
    /// stacks answer nothing.
    pub(super) fn build(subject: Subject) -> Self {
        progress("  plugging the guests");
        let (host, cloud) = (&subject.host, subject.cloud());
        let network = cloud.network(subject.overlay, "10.100.0.0/24");
        // Upstream's first sweep deletes the flows of members that came in the same pass.
        let members = host.boot_vm(&network, json!({})).port()["security_groups"][0].clone();
        let public = cloud.create("security_group", json!({"name": "public"}));
        for protocol in ["tcp", "udp"] {
            let rule = json!({
                "security_group_id": id(&public), "direction": "ingress", "protocol": protocol,
                "port_range_min": OPEN_PORT, "port_range_max": OPEN_PORT,
            });
            cloud.create("security_group_rule", rule);
        }
        let [server, router, member] = [
            json!({"security_groups": [members, id(&public), id(&ranges_group(cloud))]}),
            json!({"security_groups": [], "port_security_enabled": false}),
            json!({"fixed_ips": vec![json!({"subnet_id": network.subnet_id}); MEMBER_ADDRESSES]}),
        ]
        .map(|port| Vm::new(host, host.port(&network, port)));
        cloud.boot([&server, &router, &member]);
        subject.settle(SETTLED);

        let this = Self { server, router, member, subject };
        let [outside, member] = [Origin::Outside, Origin::Member].map(|it| this.generator(it));
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            let passes = |from: &Generator, port| from.run(protocol, port, TRIAL).finished > 0;
            eventually("policy to be in force", || {
                passes(&outside, OPEN_PORT)
                    && passes(&member, MEMBERS_PORT)
                    && !passes(&outside, MEMBERS_PORT)
            });
        }
        this
    }

    /// Sends traffic for `period`, starting with cached flows and an empty connection table.
    pub(super) fn run(&self, origin: Origin, protocol: Protocol, period: Duration) -> Run {
        let port = match origin {
            Origin::Outside => OPEN_PORT,
            Origin::Member => MEMBERS_PORT,
        };
        let (host, generator) = (&self.subject.host, self.generator(origin));
        host.appctl("revalidator/purge");
        generator.run(protocol, port, TRIAL);
        host.appctl("dpctl/flush-conntrack");
        host.appctl("dpif-netdev/pmd-stats-clear");
        let before = usage::main_thread_cpu(host, Switch::VSWITCHD);
        let tally = generator.run(protocol, port, period);
        let busy = usage::main_thread_cpu(host, Switch::VSWITCHD) - before;

        let statistics = host.appctl("dpif-netdev/pmd-stats-show");
        let statistic = |name: &str| {
            let value = statistics.lines().find_map(|line| line.trim().strip_prefix(name));
            let value = value.and_then(|value| value.parse::<f64>().ok());
            value.unwrap_or_else(|| panic!("no {name:?} in {statistics}"))
        };
        let flows = host.appctl("dpctl/dump-flows");
        // For whoever keeps the logs to see why a side is slow.
        host.write(&format!("flows-{port}-{protocol:?}.txt"), &flows);
        // The switch would otherwise sweep the table during another side's turn.
        host.appctl("dpctl/flush-conntrack");
        Run {
            passes: statistic("avg. datapath passes per packet: "),
            upcalls: statistic("miss with success upcall: "),
            flows: flows.lines().filter(|line| line.contains("actions:")).count() as f64,
            load: busy.div_duration_f64(tally.time),
            tally,
        }
    }

    /// A generator whose two ends are joined by a veth pair, with no switch between them.
    pub(super) fn bare_link(&self) -> Generator {
        let host = &self.subject.host;
        let guest = Guest::new(host, "bare", self.server.mac());
        let near = end(Wire::open(host.netns(), guest.tap()), &self.router, scattered());
        Generator::new(near, end(guest.wire(), &self.server, addresses(&self.server)))
    }

    fn generator(&self, origin: Origin) -> Generator {
        let (client, sources) = match origin {
            Origin::Outside => (&self.router, scattered()),
            Origin::Member => (&self.member, addresses(&self.member)),
        };
        let server = end(self.server.wire(), &self.server, addresses(&self.server));
        Generator::new(end(client.wire(), client, sources), server)
    }
}

fn end(wire: Wire, vm: &Vm, addresses: Vec<Ipv4Addr>) -> End {
    let mac = mac_bytes(vm.mac()).try_into().expect("six bytes");
    End { socket: wire.into_socket(), mac, addresses }
}

fn addresses(vm: &Vm) -> Vec<Ipv4Addr> {
    let address = |fixed: &Value| match fixed["ip_address"].as_str()?.parse().ok()? {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    };
    vm.port()["fixed_ips"].as_array().into_iter().flatten().filter_map(address).collect()
}

/// Addresses behind the router, which are scattered as clients' are.
fn scattered() -> Vec<Ipv4Addr> {
    let mut rng = Rng::with_seed(1);
    let address = |_| Ipv4Addr::new(10, rng.u8(128..), rng.u8(..), rng.u8(1..255));
    (0..OUTSIDE_ADDRESSES).map(address).collect()
}
