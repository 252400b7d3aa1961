//! A namespace's `mangle` tables.
//!
//! Listing them takes two processes, which would be most of a restart's work. So the loopback
//! device's alias has a digest of what was last written. It ends with the namespace, as the rules do.

use std::path::Path;
use std::sync::LazyLock;

use net_support::netlink::{Link, Netlink};
use uuid::Uuid;

use super::{NamespaceSpec, checksum, guard};
use crate::netns::Namespace;
use crate::process::Invocation;
use crate::{Error, IpVersion};

/// Asked once, since a lookup in `/proc/sys/net` takes longer with each namespace.
static KERNEL_HAS_IPV6: LazyLock<bool> = LazyLock::new(|| Path::new("/proc/sys/net/ipv6").exists());

/// Replaces the tables, unless the namespace's `links` show that they are right.
pub(super) async fn converge(
    namespace: &Namespace,
    spec: &NamespaceSpec,
    links: &[Link],
) -> Result<(), Error> {
    let [ipv4, ipv6] = [IpVersion::V4, IpVersion::V6].map(|version| {
        let (guard, checksum) = (guard::rules(version, spec), checksum::rules(version));
        format!("*mangle\n{guard}{checksum}COMMIT\n")
    });
    let digest = Uuid::new_v5(&Uuid::nil(), format!("{ipv4}{ipv6}").as_bytes());
    let alias = format!("mangle {digest}");
    if links.iter().any(|link| link.alias.as_ref() == Some(&alias)) {
        return Ok(());
    }

    // If this is cut short, the tables must not pass for the old ones either.
    if links.iter().any(|link| link.name == "lo" && link.alias.is_some()) {
        set_alias(namespace, String::new()).await?;
    }
    let restore =
        |program, table| Invocation::new(program, ["--wait"]).input(table).run(Some(namespace));
    let ipv6 =
        async { if *KERNEL_HAS_IPV6 { restore("ip6tables-restore", ipv6).await } else { Ok(()) } };
    let (ipv4, ipv6) = tokio::join!(restore("iptables-restore", ipv4), ipv6);
    ipv4.and(ipv6)?;
    // Until now, a guest may have been free to put another's MAC address in the neighbour table.
    if *KERNEL_HAS_IPV6 && spec.has_ipv6_subnet {
        namespace.enter(|| Ok(Netlink::open()?.flush_neighbours()?)).await?;
    }
    set_alias(namespace, alias).await
}

async fn set_alias(namespace: &Namespace, alias: String) -> Result<(), Error> {
    let set = move || {
        let netlink = Netlink::open()?;
        Ok(netlink.set_alias(&netlink.require_link("lo")?, &alias)?)
    };
    namespace.enter(set).await
}
