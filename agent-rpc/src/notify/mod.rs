//! What the server tells layer 2 agents.

mod l2population;

use std::net::IpAddr;

use neutron_types::{NetworkId, PortId, TunnelType};
use serde::Deserialize;
use tokio::sync::watch;

use self::l2population::{ChangeArgs, TableArgs};
pub use self::l2population::{Fdb, FdbChange, FdbEntry, FdbNetwork, FdbPeer};
pub use crate::plugin::DvrMac;
use crate::resources::{Primitive, Push, ResourceType, ResourceVersions};
use crate::transport::Incoming;
use crate::{Endpoint, Error, Request, Source, Subscription, Transport, Version, api};

/// A message for a layer 2 agent.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notification {
    /// Objects changed, anywhere in the cloud.
    Pushes(Vec<Push>),
    /// A host registered its tunnel endpoint. It may be this host.
    TunnelUpdate(Tunnel),
    /// A tunnel endpoint is gone.
    TunnelDelete(Tunnel),
    /// Forwarding entries to add.
    FdbAdd(Fdb),
    /// Forwarding entries to remove.
    FdbRemove(Fdb),
    /// Ports changed their IP addresses.
    FdbUpdate(Vec<FdbChange>),
    /// The whole list of DVR addresses.
    DvrMacs(Vec<DvrMac>),
    /// A port changed in a way that matters to its wiring.
    PortUpdate(Box<api::Port>),
    /// A port was deleted.
    PortDelete(PortId),
    /// A network's QoS policy, MTU or segment changed.
    NetworkUpdate(api::NetworkSummary),
    /// A network was deleted.
    NetworkDelete(NetworkId),
}

/// A tunnel endpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub struct Tunnel {
    /// Its address.
    #[serde(rename = "tunnel_ip")]
    pub ip: IpAddr,
    /// Its encapsulation.
    #[serde(rename = "tunnel_type")]
    pub kind: TunnelType,
}

/// Which notifications to receive.
#[derive(Debug, Clone)]
pub struct Interest {
    host: String,
    fixed: Vec<Source>,
    types: Vec<ResourceType>,
    versions: ResourceVersions,
}

impl Interest {
    /// None yet, for the agent on this host.
    pub fn new(host: impl Into<String>) -> Self {
        let versions = ResourceVersions::default();
        Self { host: host.into(), fixed: Vec::new(), types: Vec::new(), versions }
    }

    /// Pushes of these types. The subscription follows `versions` as they are learned.
    pub fn resources(
        mut self,
        versions: ResourceVersions,
        types: impl IntoIterator<Item = ResourceType>,
    ) -> Self {
        self.versions = versions;
        self.types.extend(types);
        self
    }

    /// Tunnel endpoints that come and go. This also answers openstack-helm's liveness probe,
    /// which calls the host on the same topic.
    pub fn tunnels(self) -> Self {
        self.fanout_and_host("tunnel-update").fanout("tunnel-delete")
    }

    /// l2population's forwarding entries.
    pub fn l2population(self) -> Self {
        self.fanout_and_host("l2population-update")
    }

    /// Changes to the list of DVR addresses.
    pub fn dvr(self) -> Self {
        self.fanout("dvr-update")
    }

    /// The updates and deletions of ports and networks that came before pushes did.
    pub fn classic(self) -> Self {
        ["port-update", "port-delete", "network-update", "network-delete"]
            .into_iter()
            .fold(self, Self::fanout)
    }

    fn fanout(mut self, subject: &str) -> Self {
        self.fixed.push(Source::Fanout(format!("{NOTIFIER}-{subject}")));
        self
    }

    fn fanout_and_host(mut self, subject: &str) -> Self {
        self.fixed.extend(Source::fanout_and_host(&format!("{NOTIFIER}-{subject}"), &self.host));
        self
    }

    fn sources(&self) -> Vec<Source> {
        let pushes = self.types.iter().flat_map(|&kind| self.versions.topics(kind));
        pushes.map(Source::Fanout).chain(self.fixed.iter().cloned()).collect()
    }
}

const NOTIFIER: &str = "q-agent-notifier";

/// Subscribes to notifications.
pub fn subscribe(transport: &Transport, interest: Interest) -> Subscription<Notification> {
    let mut learned = interest.versions.changes();
    let (sender, sources) = watch::channel(interest.sources());
    tokio::spawn(async move {
        loop {
            tokio::select! {
                Ok(()) = learned.changed() => drop(sender.send_replace(interest.sources())),
                () = sender.closed() => break,
            }
        }
    });
    let methods = DECODERS.map(|(method, _)| method);
    transport.subscribe_as(sources, Endpoint::new(Version::new(1, 5), &methods))
}

/// A method, and how to read a request for it.
pub(crate) type Decoder<T> = (&'static str, fn(&Request) -> Result<T, Error>);

/// Decodes a request by its method. The server only casts, but a call is acknowledged.
pub(crate) async fn accept<T>(decoders: &[Decoder<T>], request: Request) -> Result<T, Error> {
    let decoder = decoders.iter().find(|(method, _)| *method == request.method());
    let (_, decode) = decoder.ok_or_else(|| Error::invalid("method", request.method()))?;
    let message = decode(&request)?;
    request.reply(&()).await?;
    Ok(message)
}

/// Reads the one argument of a request that has this name.
macro_rules! argument {
    ($request:expr, $name:ident: $type:ty) => {{
        #[derive(serde::Deserialize)]
        struct Args {
            $name: $type,
        }
        $request.args::<Args>().map(|args| args.$name)
    }};
}
pub(crate) use argument;

const DECODERS: [Decoder<Notification>; 11] = [
    ("push", pushes),
    ("tunnel_update", |request| request.args().map(Notification::TunnelUpdate)),
    ("tunnel_delete", |request| request.args().map(Notification::TunnelDelete)),
    ("add_fdb_entries", |request| fdb(request).map(Notification::FdbAdd)),
    ("remove_fdb_entries", |request| fdb(request).map(Notification::FdbRemove)),
    ("update_fdb_entries", |request| {
        request.args().map(ChangeArgs::into_changes).map(Notification::FdbUpdate)
    }),
    ("dvr_mac_address_update", |request| {
        argument!(request, dvr_macs: Vec<DvrMac>).map(Notification::DvrMacs)
    }),
    ("port_update", |request| {
        argument!(request, port: Box<api::Port>).map(Notification::PortUpdate)
    }),
    ("port_delete", |request| argument!(request, port_id: PortId).map(Notification::PortDelete)),
    ("network_update", |request| {
        argument!(request, network: api::NetworkSummary).map(Notification::NetworkUpdate)
    }),
    ("network_delete", |request| {
        argument!(request, network_id: NetworkId).map(Notification::NetworkDelete)
    }),
];

fn pushes(request: &Request) -> Result<Notification, Error> {
    #[derive(Deserialize)]
    struct Args<'a> {
        #[serde(borrow)]
        resource_list: Vec<Primitive<'a>>,
        event_type: &'a str,
    }
    let Args { resource_list, event_type } = request.args()?;
    let pushes = resource_list.iter().map(|object| object.to_push(event_type == "deleted"));
    pushes.collect::<Result<_, _>>().map(Notification::Pushes)
}

fn fdb(request: &Request) -> Result<Fdb, Error> {
    let direct = matches!(request.source(), Source::Host { .. });
    Ok(request.args::<TableArgs>()?.into_fdb(direct))
}

impl Incoming for Notification {
    async fn accept(request: Request) -> Result<Self, Error> {
        accept(&DECODERS, request).await
    }
}
