//! Veth devices, over netlink.

use std::io;
use std::time::Duration;

use futures_util::TryStreamExt;
use rtnetlink::packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage};
use rtnetlink::{Handle, LinkUnspec, LinkVeth};
use tracing::warn;

use crate::config::Link;

const DEADLINE: Duration = Duration::from_secs(10);

/// Makes a link's pair, down, if it is missing. Returns whether it was.
pub(super) async fn create(link: &Link) -> io::Result<bool> {
    with_netlink(async |netlink| {
        if find(netlink, &link.inner).await?.is_some() {
            return Ok(false);
        }
        let mut pair = LinkVeth::new(&link.inner, &link.outer).build();
        // The builder would bring one end up before it is safe to.
        (pair.header.flags, pair.header.change_mask) = Default::default();
        netlink.link().add(pair).execute().await?;
        [&link.inner, &link.outer].into_iter().for_each(|name| silence_ipv6(name));
        Ok(true)
    })
    .await
}

/// Sets a link's pair up or down.
pub(super) async fn configure(link: &Link, mtu: Option<u32>, up: bool) -> io::Result<()> {
    with_netlink(async |netlink| {
        for name in [&link.inner, &link.outer] {
            let mut change = LinkUnspec::new_with_name(name);
            if let Some(mtu) = mtu {
                change = change.mtu(mtu);
            }
            let change = if up { change.up() } else { change.down() };
            netlink.link().set(change.build()).execute().await?;
        }
        Ok(())
    })
    .await
}

/// Deletes a device and its peer, if it exists and is a veth. Returns whether it did.
pub(crate) async fn delete(name: &str) -> io::Result<bool> {
    with_netlink(async |netlink| match find(netlink, name).await? {
        Some(device) if is_veth(&device) => {
            netlink.link().del(device.header.index).execute().await.map(|()| true)
        }
        _ => Ok(false),
    })
    .await
}

/// Without this, the host would solicit routers on a tenant's flat network, and be reachable from it.
fn silence_ipv6(device: &str) {
    match std::fs::write(format!("/proc/sys/net/ipv6/conf/{device}/disable_ipv6"), "1") {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            warn!("cannot turn IPv6 off on {device}: {error}");
        }
        _ => {}
    }
}

fn is_veth(device: &LinkMessage) -> bool {
    device.attributes.iter().any(|attribute| {
        matches!(attribute, LinkAttribute::LinkInfo(info) if info.contains(&LinkInfo::Kind(InfoKind::Veth)))
    })
}

async fn find(netlink: &Handle, name: &str) -> Result<Option<LinkMessage>, rtnetlink::Error> {
    // The switch's own ports may have names that no device could.
    if name.len() >= nix::libc::IFNAMSIZ {
        return Ok(None);
    }
    let mut found = std::pin::pin!(netlink.link().get().match_name(name.to_owned()).execute());
    match found.try_next().await {
        Err(rtnetlink::Error::NetlinkError(error)) if error.raw_code() == -nix::libc::ENODEV => {
            Ok(None)
        }
        result => result,
    }
}

async fn with_netlink<T>(
    work: impl AsyncFnOnce(&Handle) -> Result<T, rtnetlink::Error>,
) -> io::Result<T> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::select! {
        result = tokio::time::timeout(DEADLINE, work(&handle)) => match result? {
            Err(rtnetlink::Error::NetlinkError(error)) => Err(error.to_io()),
            result => result.map_err(io::Error::other),
        },
        () = connection => Err(io::ErrorKind::ConnectionAborted.into()),
    }
}
