//! Looking at the host, and changing nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use net_support::Gather;
use neutron_types::{NetworkId, PortId};

use crate::dnsmasq::{Offers, file};
use crate::host::Wiring;
use crate::netns::Namespace;
use crate::process::{Process, Program};
use crate::runtime::{Host, NetworkPlan};
use crate::scope::ServerScope;
use crate::{Error, Network, Port, PortService, Presence};

/// Reads only pid files and namespaces, so it never waits for a network's lock.
pub(crate) fn inventory(host: &Host) -> Result<BTreeMap<NetworkId, Presence>, Error> {
    let mut inventory = BTreeMap::<_, Presence>::new();
    for (network, slot) in host.directories.list()? {
        let pid_file = host.directories.path(network, slot).join(file::PID);
        let dnsmasq = Process::from_pid_file(&pid_file, Program::Dnsmasq, &pid_file)?;
        let presence = inventory.entry(network).or_default();
        presence.dnsmasq.extend(dnsmasq.map(|process| process.pid));
        presence.namespace = Namespace::open(network)?.map(|namespace| namespace.to_string());
        presence.proxy = host.proxies.find(network)?.map(|process| process.pid);
    }
    Ok(inventory)
}

/// Like [`inventory`], this waits for no lock, so it answers while a pass is stuck.
pub(crate) async fn ports(
    host: &Host,
    network: &Network,
) -> Result<BTreeMap<PortId, PortService>, Error> {
    let mut omissions = Vec::new();
    let plan = NetworkPlan::new(&host.settings, host.has_ipv6, network, &mut omissions)?;
    let namespace = Namespace::open(network.id)?;
    let wiring = Wiring { switch: &host.switch, namespace: namespace.as_ref() };
    let (found, scopes) = (wiring.found_devices().await?, ServerScope::all(network)?);

    let mut servers = Vec::new();
    for (scope, (server, device)) in scopes.iter().zip(plan.servers.iter().zip(&plan.spec.devices))
    {
        let fault = match wiring.is_plugged(device, &found).await? {
            false => Some("is not plugged"),
            true => host.switch.is_dead(device).then_some("has not been wired by the OVS agent"),
        };
        let fault = fault.map(|fault| format!("the DHCP port {} {fault}", device.port));
        servers.push(Offers::read(scope, &server.instance, fault)?);
    }

    let service = |port: &Port| {
        let mut service = PortService::default();
        let unreached = "no server on this host has its subnet";
        service.refusals.extend(port.fixed_ips.iter().map(|ip| (ip.ip_address, unreached.into())));
        servers.iter().for_each(|server| server.add_to(&mut service, port));
        let own = omissions.iter().filter(|omission| omission.concerns(port));
        service.omissions = Vec::from_iter(BTreeSet::from_iter(own.map(ToString::to_string)));
        (port.id, service)
    };
    Ok(network.ports.iter().map(service).gather())
}

pub(crate) async fn preview(host: &Host, network: &Network) -> Result<Vec<String>, Error> {
    // Planning would make a missing log directory. No dnsmasq can be logging to it yet.
    let mut settings = host.settings.clone();
    let logs = settings.dnsmasq.base_log_dir.as_ref().map(|it| it.join(network.id.to_string()));
    let would_log = logs.is_some_and(|folder| !folder.is_dir());
    if would_log {
        Arc::make_mut(&mut settings).dnsmasq.base_log_dir = None;
    }
    let mut omissions = Vec::new();
    let plan = NetworkPlan::new(&settings, host.has_ipv6, network, &mut omissions)?;

    let mut changes = Vec::new();
    let namespace = Namespace::open(network.id)?;
    changes.extend(namespace.is_none().then(|| "its namespace would be made".to_owned()));
    for (id, slot) in host.directories.list()? {
        if id == network.id && plan.servers.iter().all(|server| server.slot != slot) {
            changes.push(format!("the server in {} would be removed", slot.key(network.id)));
        }
    }
    let wiring = Wiring { switch: &host.switch, namespace: namespace.as_ref() };
    let found = wiring.found_devices().await?;
    let stale = found.names().filter(|name| !plan.keeps(name));
    changes.extend(stale.map(|name| format!("device {name} would be removed")));

    for (server, device) in plan.servers.iter().zip(&plan.spec.devices) {
        let mut reason = would_log.then_some("it would keep a log");
        if !wiring.is_plugged(device, &found).await? {
            changes.push(format!("device {} would be plugged", device.name));
            reason = Some("its device must be plugged again");
        }
        changes.extend(server.preview(namespace.as_ref(), reason)?);
    }
    changes.extend(host.proxies.preview(network.id, plan.proxy.as_ref(), namespace.as_ref())?);
    changes.extend(omissions.iter().map(|omission| format!("it would have {omission}")));
    Ok(changes)
}
