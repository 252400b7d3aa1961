//! What a connection can ask about a bridge, apart from its flows.

use super::{Connection, Error};
use crate::flow::{Group, Names};
use crate::openflow::codec::{Reply, Request};
use crate::openflow::{GroupStats, Meter, MeterStats, PortDescription, PortStats, TableStats};

/// Sends a request, and joins the lists in its replies of one kind.
macro_rules! gather {
    ($connection:expr, $what:literal, $request:ident, $reply:ident) => {
        $connection.call($what, Request::$request, Vec::new(), |all, reply| {
            if let Reply::$reply(part) = reply {
                all.extend(part);
            }
        })
    };
}

impl Connection {
    /// Every meter, in no particular order.
    pub async fn dump_meters(&self) -> Result<Vec<Meter>, Error> {
        gather!(self, "a dump of meters", DumpMeters, Meters).await
    }

    /// Every group, in no particular order. [`commit`](Self::commit) changes groups.
    pub async fn dump_groups(&self) -> Result<Vec<Group>, Error> {
        gather!(self, "a dump of groups", DumpGroups, Groups).await
    }

    /// Every port, in no particular order.
    pub async fn dump_ports(&self) -> Result<Vec<PortDescription>, Error> {
        gather!(self, "a dump of ports", DumpPorts, Ports).await
    }

    /// The counters of every port, in no particular order.
    pub async fn port_stats(&self) -> Result<Vec<PortStats>, Error> {
        gather!(self, "the counters of ports", PortStats, PortStats).await
    }

    /// The counters of every table, empty ones too, in order.
    pub async fn table_stats(&self) -> Result<Vec<TableStats>, Error> {
        gather!(self, "a count of flows", CountFlows, TableStats).await
    }

    /// The counters of every meter, in no particular order.
    pub async fn meter_stats(&self) -> Result<Vec<MeterStats>, Error> {
        gather!(self, "the counters of meters", MeterStats, MeterStats).await
    }

    /// The counters of every group, in no particular order.
    pub async fn group_stats(&self) -> Result<Vec<GroupStats>, Error> {
        gather!(self, "the counters of groups", GroupStats, GroupStats).await
    }

    /// The names of the bridge's ports and tables, as `ovs-ofctl --names` uses them. OpenFlow cuts
    /// a port's name to 15 bytes, and a table's to 31.
    pub async fn names(&self) -> Result<Names, Error> {
        let mut names = Names::new();
        for port in self.dump_ports().await? {
            names.add_port(&port.name, port.port);
        }
        for (table, name) in gather!(self, "the names of tables", NameTables, TableNames).await? {
            names.add_table(&name, table);
        }
        Ok(names)
    }
}
