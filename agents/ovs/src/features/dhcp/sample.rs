//! A port to answer for, in tests and fuzzers.

use agent_rpc::resources::{FixedIp, Port, PortDetails, Subnet};
use neutron_types::{MacAddr, NetworkId, PortId, SubnetId};
use serde_json::json;

use super::client::Client;
use super::settings::Settings;
use super::{Answer, extra};
use crate::features::responder::frame;

pub(super) const MAC: MacAddr = MacAddr::new([0xfa, 0x16, 0x3e, 0, 0, 5]);

#[derive(Debug)]
pub(super) struct Sample {
    pub(super) settings: Settings,
    pub(super) port: Port,
    /// The IPv6 one, and then the IPv4 one.
    pub(super) subnets: Vec<Subnet>,
}

impl Sample {
    /// A port with 2001:db8::5 and 10.0.0.5.
    pub(super) fn new() -> Self {
        let network = NetworkId::from_u128(1);
        let mut port = Port::new(PortId::from_u128(5), network, MAC);
        port.details = Some(Box::<PortDetails>::default());
        let mut subnets = Vec::new();
        for (n, address) in (1..).zip(["2001:db8::5/64", "10.0.0.5/24"]) {
            let (subnet_id, address) =
                (SubnetId::from_u128(n), address.parse::<ipnet::IpNet>().unwrap());
            port.fixed_ips.push(FixedIp { subnet_id, ip: address.addr() });
            subnets.push(Subnet::new(subnet_id, network, address.trunc()));
        }
        subnets[0].ipv6_ra_mode = Some(agent_rpc::api::Ipv6Mode::Stateful);
        subnets[1].gateway_ip = Some([10, 0, 0, 1].into());
        Self { settings: Settings::sample(), port, subnets }
    }

    pub(super) fn add_option(&mut self, ip_version: u8, name: &str, value: &str) {
        let option = json!({"opt_name": name, "opt_value": value, "ip_version": ip_version});
        let details = self.port.details.get_or_insert_default();
        details.dhcp_options.push(serde_json::from_value(option).unwrap());
    }

    pub(super) fn client(&self) -> Client<'_> {
        Client {
            settings: &self.settings,
            record: &self.port,
            mac: MAC,
            mtu: 1450,
            domains: self.settings.domain.domains(None),
            subnets: self.subnets.iter().collect(),
        }
    }
}

/// Answers a frame for a port that has these extra options. Returns whether there was an answer,
/// and panics if that is no sound frame or exceeds the MTU.
#[cfg_attr(not(fuzzing), allow(unreachable_pub))]
pub fn answer(frame: &[u8], options: &[(&str, &str)]) -> bool {
    let mut sample = Sample::new();
    for (name, value) in options {
        [4, 6].into_iter().for_each(|version| sample.add_option(version, name, value));
    }
    let client = sample.client();
    extra::refusals(client.extra_options()).for_each(drop);
    let Some(reply) = Answer::to(&client, frame).frame else { return false };
    assert!(frame::parse(&reply).is_some() && reply.len() <= 14 + usize::from(client.mtu));
    true
}
