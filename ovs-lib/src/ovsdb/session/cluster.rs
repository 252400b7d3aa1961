//! Whether a server is the one to use, by what it says of itself in its `_Server` database.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::ovsdb::database::new_row;
use crate::ovsdb::{Error, Uuid};

/// The name of that database, which is also the id of the monitor on it.
pub(super) const SERVER: &str = "_Server";

/// Which of a cluster's servers will do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::ovsdb) enum Membership {
    Leader,
    Any,
}

/// Why a server that answers will not do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(super) enum Unfit {
    #[error("it does not serve that database")]
    NoDatabase,
    #[error("it is cut off from its cluster")]
    CutOff,
    #[error("it is not the leader")]
    NotLeader,
    #[error("its data is older than some already seen")]
    Stale,
}

/// A row of the `Database` table.
#[derive(Deserialize)]
struct Report {
    name: String,
    model: String,
    connected: bool,
    leader: bool,
    cid: Option<Uuid>,
    index: Option<i64>,
}

/// How far the cluster's log is known to have got. It outlasts connections.
#[derive(Debug, Default)]
pub(super) struct Progress {
    cluster: Option<Uuid>,
    index: Option<i64>,
}

/// Follows one server's report on one database.
#[derive(Default)]
pub(super) struct Standing(Option<(Uuid, Report)>);

impl Standing {
    /// The parameters of the `monitor` request.
    pub(super) fn request() -> Value {
        let columns = ["name", "model", "connected", "leader", "cid", "index"];
        json!([SERVER, SERVER, {"Database": {"columns": columns}}])
    }

    /// Takes in a `<table-updates>` object.
    pub(super) fn apply(&mut self, database: &str, updates: &str) -> Result<(), Error> {
        let tables: BTreeMap<String, BTreeMap<Uuid, &RawValue>> =
            serde_json::from_str(updates).map_err(Error::protocol)?;
        for (&id, update) in tables.values().flatten() {
            self.0.take_if(|(known, _)| *known == id);
            let Some(row) = new_row(update).map_err(Error::Protocol)? else { continue };
            let report: Report = row.decode().map_err(Error::protocol)?;
            if report.name == database {
                self.0 = Some((id, report));
            }
        }
        Ok(())
    }

    pub(super) fn check(&self, wanted: Membership, progress: &mut Progress) -> Result<(), Unfit> {
        let (_, report) = self.0.as_ref().ok_or(Unfit::NoDatabase)?;
        if report.model == "standalone" {
            return Ok(());
        }
        if !report.connected {
            return Err(Unfit::CutOff);
        }
        if wanted == Membership::Leader && (!report.leader || report.model == "relay") {
            return Err(Unfit::NotLeader);
        }
        // A relay has no log. A cluster that was made afresh has another id, and counts anew.
        if report.cid.is_some() {
            if report.cid == progress.cluster && report.index < progress.index {
                return Err(Unfit::Stale);
            }
            *progress = Progress { cluster: report.cid, index: report.index };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn standing(model: &str, connected: bool, leader: bool, cluster: u128, index: i64) -> Standing {
        let row = json!({"name": "db", "model": model, "connected": connected, "leader": leader,
            "cid": ["uuid", Uuid::from_u128(cluster)], "index": index});
        let updates = json!({"Database": {Uuid::nil().to_string(): {"new": row}}});
        let mut standing = Standing::default();
        standing.apply("db", &updates.to_string()).unwrap();
        standing
    }

    #[test]
    fn a_server_must_be_connected_leading_and_no_older_than_the_last() {
        use Membership::{Any, Leader};

        let mut progress = Progress::default();
        for (standing, wanted, verdict) in [
            (Standing::default(), Any, Err(Unfit::NoDatabase)),
            (standing("standalone", true, true, 0, 0), Leader, Ok(())),
            (standing("relay", true, true, 0, 0), Leader, Err(Unfit::NotLeader)),
            (standing("clustered", false, true, 1, 9), Any, Err(Unfit::CutOff)),
            (standing("clustered", true, false, 1, 9), Leader, Err(Unfit::NotLeader)),
            (standing("clustered", true, false, 1, 9), Any, Ok(())),
            (standing("clustered", true, true, 1, 8), Leader, Err(Unfit::Stale)),
            (standing("clustered", true, true, 1, 9), Leader, Ok(())),
            (standing("clustered", true, true, 2, 1), Leader, Ok(())),
        ] {
            assert_eq!(standing.check(wanted, &mut progress), verdict);
        }
    }
}
