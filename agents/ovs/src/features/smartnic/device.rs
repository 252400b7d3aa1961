//! Whether a device may be taken for a representor. A binding's profile can name any device, and
//! one that the card itself uses must never be handed to a tenant.

use std::net::IpAddr;

use net_support::netlink::{Address, Error, Link, Netlink};

/// The kernel datapath is the master of every device on the switch, for a moment longer than the
/// database says.
const DATAPATH: &str = "ovs-system";
const LONGEST_NAME: usize = 15;

pub(super) fn is_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(is_plain)
}

/// Says why a device cannot be plugged, if it cannot. It blocks.
pub(super) fn inspect(name: &str) -> Result<(), String> {
    let read = || {
        let netlink = Netlink::open()?;
        Ok::<_, Error>((netlink.links()?, netlink.addresses()?))
    };
    let (links, addresses) = read().map_err(|error| error.to_string())?;
    judge(name, &links, &addresses).map_err(|fault| format!("device {name} {fault}"))
}

fn judge(name: &str, links: &[Link], addresses: &[Address]) -> Result<(), &'static str> {
    let link = links.iter().find(|link| link.name == name).ok_or("does not exist")?;
    let is_routable = |address: &Address| match address.cidr.addr() {
        IpAddr::V6(ip) => !ip.is_unicast_link_local(),
        IpAddr::V4(_) => true,
    };
    let is_stacked = |other: &Link| {
        other.master == Some(link.index) || other.parent == Some(link.index) && !other.is_veth
    };
    let is_master = |other: &Link| link.master == Some(other.index) && other.name != DATAPATH;
    // The kernel names a card's own ports `p0`, `p1` and so on, and representors `pf0vf1` or the like.
    let is_uplink = |port: &str| {
        port.strip_prefix('p').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    if addresses.iter().any(|address| address.link == link.index && is_routable(address)) {
        Err("has an address of this host")
    } else if links.iter().any(|other| is_stacked(other) || is_master(other)) {
        Err("is part of a bond, a bridge or a VLAN")
    } else if link.port_name.as_deref().is_some_and(is_uplink) {
        Err("is a physical port")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_the_card_uses_is_refused() {
        let link = |index, name: &str, edit: fn(&mut Link)| {
            let mut link = Link::default();
            (link.index, link.name) = (index, name.into());
            edit(&mut link);
            link
        };
        let links = [
            link(1, "pf0hpf", |it| it.port_name = Some("c1pf0".into())),
            link(2, "pf0vf1", |it| it.port_name = Some("pf0vf1".into())),
            link(3, "uplink", |it| it.port_name = Some("p0".into())),
            link(4, "bond0", |_| {}),
            link(5, "member", |it| it.master = Some(4)),
            link(6, "oob", |_| {}),
            link(7, "oob.10", |it| it.parent = Some(6)),
        ];
        for name in ["pf0hpf", "pf0vf1"] {
            assert_eq!(judge(name, &links, &[]), Ok(()));
        }
        for name in ["uplink", "bond0", "member", "oob", "absent"] {
            assert!(judge(name, &links, &[]).is_err(), "{name}");
        }
    }
}
