//! `ovs-lib`'s flows and OpenFlow connection, against a real switch and `ovs-ofctl`.

mod bench;
mod changes;
mod codec;
mod connection;
mod corpus;
mod dumps;
mod examples;
mod forms;
mod groups;
mod monitor;
mod packets;
mod preload;
mod reconciler;
mod stats;
