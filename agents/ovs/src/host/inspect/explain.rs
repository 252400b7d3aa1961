//! The host, as `explain` and the checks of its uplinks read it.

use std::net::IpAddr;

use agent_pipeline::firewall::{Datagram, Policy};
use agent_rpc::resources::SecurityGroup;
use agent_runtime::admin::{PortNames, PortSelector, SelectorError};
use neutron_types::{LocalVlan, NetworkId, PortId, SecurityGroupId};
use ovs_lib::flow::{Field, Match};
use ovs_lib::ovsdb::Replica;

use crate::config::BridgeId;
use crate::explain::judge::{Entry, Exit, Local, Plugged};
use crate::extension::Handling;
use crate::host::{Host, Path};
use crate::uplinks::{Carried, Endpoint, Uplinks};

/// The bit of a VLAN header's match that says that there is one.
const TAGGED: u16 = 0x1000;

struct Here<'a> {
    host: &'a Host,
    uplinks: &'a Uplinks,
}

impl Host {
    pub(crate) fn for_explain<'a>(&'a self, uplinks: &'a Uplinks) -> impl Local + 'a {
        Here { host: self, uplinks }
    }

    pub(crate) fn survey_uplinks(&self, replica: &Replica, endpoint: &Endpoint) -> Uplinks {
        let segments = self.view.vlans.manager.iter().filter_map(|mapping| {
            let network = mapping.segment.network;
            let mtu = self.view.network(network).found().and_then(|network| network.mtu);
            Some(Carried { network, path: self.view.path(mapping.vlan)?, mtu })
        });
        Uplinks::of(&self.view.layout, replica, endpoint, &Vec::from_iter(segments))
    }
}

impl Here<'_> {
    fn path(&self, network: NetworkId) -> Option<(LocalVlan, Path)> {
        let vlan = self.host.view.vlans.manager.by_network(network).next()?.vlan;
        Some((vlan, self.host.view.path(vlan)?))
    }

    fn bridge(&self, id: BridgeId) -> String {
        self.host.view.layout.bridges[id].name.clone()
    }
}

impl Local for Here<'_> {
    fn name(&self) -> &str {
        self.host.view.host()
    }

    fn policy(&self) -> &Policy {
        self.host.policy()
    }

    fn plugged(&self) -> Vec<Plugged<'_>> {
        let plugs = self.host.view.vifs.plugs().iter().map(|(&id, plug)| {
            let (state, why) = self.host.state_of(id);
            let entry = plug.vif.ofport.filter(|_| !plug.is_ancillary).map(|ofport| Entry {
                bridge: self.bridge(BridgeId::INTEGRATION),
                matches: Match::new().in_port(ofport),
            });
            let (interface, record) = (plug.vif.name.as_str(), self.host.view.record(id).found());
            Plugged {
                id,
                interface,
                record,
                fault: why.map(|why| format!("{state}: {why}")),
                entry,
            }
        });
        plugs.collect()
    }

    fn select(&self, name: &PortSelector) -> Result<PortId, SelectorError> {
        match name.one(self.host.port_names()) {
            Err(SelectorError::Unknown(_)) => {
                let members = self.host.firewall.member_ports().map(PortNames::new);
                name.one(members.chain(self.host.view.world.cache.ports().map(PortNames::from)))
            }
            plugged => plugged,
        }
    }

    fn member_addresses(&self, port: PortId) -> Vec<IpAddr> {
        let cache = &self.host.view.world.cache;
        let own = cache.ports().flat_map(|port| &port.security_groups);
        let rules = own.filter_map(|&id| self.group(id)).flat_map(|group| &group.rules);
        let member = rules.filter_map(|rule| cache.member(rule.remote_group?, port)).next();
        member.map(|member| member.addresses.to_vec()).unwrap_or_default()
    }

    fn group(&self, id: SecurityGroupId) -> Option<&SecurityGroup> {
        self.host.view.security_group(id).found()
    }

    fn extensions(&self, sender: Option<PortId>, packet: &Datagram) -> Vec<(&str, Handling)> {
        let extensions = self.host.features.extensions().filter(|&(name, _)| name != "qos");
        extensions.map(|(name, it)| (name, it.explain(&self.host.view, sender, packet))).collect()
    }

    fn exit(&self, network: NetworkId) -> Option<Exit> {
        let (vlan, path) = self.path(network)?;
        let (wire, peers) = match path {
            Path::Local => ("local".into(), None),
            Path::Provider(bridge, tag) => {
                let wire = tag.map_or("untagged".into(), |tag| format!("VLAN {tag}"));
                (format!("{wire} on {}", self.bridge(bridge)), None)
            }
            Path::Tunnel(_, kind, key) => {
                let peers = self.host.view.world.peers.of(vlan).into_iter();
                (format!("{kind} {key}"), Some(peers.map(|(_, endpoint)| endpoint).collect()))
            }
        };
        Some(Exit {
            bridge: path.bridge().map(|id| self.bridge(id)),
            description: format!("local VLAN {vlan} is {wire}"),
            peers,
            obstacle: self.uplinks.obstacle(path),
            misfit: self.uplinks.misfit_of(network).map(String::from),
        })
    }

    fn inlet(&self, network: NetworkId, peer: Option<IpAddr>) -> Option<Entry> {
        let view = &self.host.view;
        let (bridge, matches) = match self.path(network)?.1 {
            Path::Local => return None,
            // What a physical bridge does with a frame from the wire depends on what it has learned.
            Path::Provider(bridge, tag) => {
                let link = Match::new().in_port(view.links()[bridge].inner?);
                (BridgeId::INTEGRATION, link.with(Field::VLAN_TCI, tag.map_or(0, |it| it | TAGGED)))
            }
            Path::Tunnel(bridge, kind, key) => {
                let tunnel = *view.tunnels.get((kind, peer?))?;
                (bridge, Match::new().in_port(tunnel).with(Field::TUN_ID, key))
            }
        };
        Some(Entry { bridge: self.bridge(bridge), matches })
    }
}
