//! The calls that the host needs made to the server, and their answers.
//!
//! None is ever awaited on the wiring path: the loop starts them, and feeds the answers back.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use agent_rpc::api;
use agent_rpc::cache::{Comparison, PullRequest, Pulled, Summary};
use agent_rpc::resources::PortStatus;
use neutron_types::{LocalVlan, MacAddr, NetworkId, PortId, TunnelType};

use super::Host;
use super::binding::{Presence, is_active_on};
use super::port::{Live, Told};
use super::status::Report;
use super::trunks::{TrunkCall, TrunkReply};

/// More would only take the server's time from pulls, but one slow call must not hold up all others.
const MAX_REPORTS_IN_FLIGHT: usize = 2;
/// How long a busy server may take to give a port the status that was reported.
const FOLLOW_UP: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub(crate) enum Request {
    Pull(PullRequest),
    TunnelSync(TunnelType, IpAddr),
    /// A status report, and the segments whose forwarding entries it asks for.
    Report(Report, Vec<LocalVlan>),
    DvrMacs,
    /// A call about the trunk of this parent port.
    Trunk(PortId, TrunkCall),
    Compare(Comparison),
    /// The ports of these networks that changed within this time.
    Neighbours(Vec<NetworkId>, Duration),
    /// The ports that the server has active on this host.
    RollCall,
}

#[derive(Debug)]
pub(crate) enum Answer {
    Pull(PullRequest, Result<Pulled, agent_rpc::Error>),
    /// Every endpoint and its host, unless the call failed.
    TunnelSync(TunnelType, Option<Vec<(IpAddr, Option<String>)>>),
    Report {
        report: Report,
        segments: Vec<LocalVlan>,
        failed: Vec<PortId>,
    },
    /// This host's DVR MAC and every host's, unless a call failed.
    DvrMacs(Option<(MacAddr, Vec<MacAddr>)>),
    Trunk(PortId, Option<TrunkReply>),
    Compare(Comparison, Result<Summary, agent_rpc::Error>),
    Neighbours(Vec<api::Port>),
    RollCall(Option<Vec<api::Port>>),
}

impl Request {
    /// Its label in the metrics.
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Pull(_) => "pull",
            Self::TunnelSync(..) => "tunnel_sync",
            Self::Report(..) => "status",
            Self::DvrMacs => "dvr",
            Self::Trunk(..) => "trunk",
            Self::Compare(_) | Self::Neighbours(..) | Self::RollCall => "compare",
        }
    }
}

impl Host {
    /// The read-only calls that are due.
    pub(crate) fn start_pulls(&mut self) -> impl Iterator<Item = Request> + use<> {
        self.cache.next_pulls().into_iter().map(Request::Pull)
    }

    /// The calls that change the server's records and are due, with at most `limit` ports in each.
    pub(crate) fn start_reports(&mut self, limit: usize, now: Instant) -> Vec<Request> {
        // No port is reported before the first sync, so until then the server's time goes to pulls.
        let syncs = std::iter::from_fn(|| self.is_synced.then(|| self.peers.start_sync(now))?);
        let mut requests: Vec<_> =
            syncs.map(|(kind, local_ip)| Request::TunnelSync(kind, local_ip)).collect();
        if self.routers.as_mut().is_some_and(|routers| routers.start_fetch(now)) {
            requests.push(Request::DvrMacs);
        }
        requests.extend(
            self.start_trunk_calls(now)
                .into_iter()
                .map(|(parent, call)| Request::Trunk(parent, call)),
        );
        while self.reports_in_flight < MAX_REPORTS_IN_FLIGHT {
            let plain = |host: &mut Self| {
                Some(Request::Report(host.status.start_next(limit, now)?, Vec::new()))
            };
            let Some(request) = self.start_refresh(limit, now).or_else(|| plain(self)) else {
                break;
            };
            self.reports_in_flight += 1;
            requests.push(request);
        }
        requests
    }

    pub(crate) fn answer(&mut self, answer: Answer, now: Instant) {
        match answer {
            Answer::Pull(request, result) => {
                self.stall.note_pull(result.is_ok(), now);
                self.cache.apply_pull(request, result);
            }
            Answer::TunnelSync(kind, endpoints) => {
                // Its ports have been waiting to be reported up.
                if !self.peers.is_registered(kind) {
                    self.dirty.extend(self.ports.keys());
                }
                self.peers.finish_sync(kind, endpoints, now);
            }
            Answer::Compare(comparison, Ok(summary)) => {
                self.cache.apply_comparison(&comparison, &summary)
            }
            Answer::Compare(_, Err(_)) => {}
            Answer::Neighbours(ports) => self.compare_neighbours(&ports),
            Answer::RollCall(ports) => self.finish_roll_call(ports),
            Answer::DvrMacs(macs) => {
                if let Some(routers) = &mut self.routers {
                    routers.finish_fetch(macs, now);
                }
            }
            Answer::Trunk(parent, reply) => {
                if let Some(trunks) = &mut self.trunks {
                    trunks.finish(parent, reply, now);
                }
            }
            Answer::Report { report, segments, failed } => {
                self.reports_in_flight -= 1;
                self.status.finish(&report, &failed, now);
                self.unsettled.extend(&report.ports);
                for &id in report.ports.iter().filter(|id| !failed.contains(id)) {
                    if let Some(port) = self.ports.get_mut(&id)
                        && !std::mem::take(&mut port.is_reminder)
                    {
                        self.follow_ups.push_back((now + FOLLOW_UP, id));
                    }
                }
                for (port, vlan) in report.ports.iter().zip(segments) {
                    self.peers.dump_requested(vlan, !failed.contains(port), now);
                }
            }
        }
    }

    /// Has each port reported once more whose status has not followed its report. When our "up"
    /// and the DHCP agent's report reach the server together, each can find the other still to come,
    /// and neither counts. A "down" that crosses another change to the port can be dropped.
    pub(super) fn follow_up(&mut self, now: Instant) {
        while let Some((_, id)) = self.follow_ups.pop_front_if(|(due, _)| *due <= now) {
            if let (Some(port), Some(record)) =
                (self.ports.get_mut(&id), self.cache.port(id).found())
                && match (port.told, &port.state) {
                    (Told::Down { .. }, _) => is_active_on(record, &self.name),
                    (_, Ok(live)) => {
                        record.status != PortStatus::Active && live.presence == Presence::Bound
                    }
                    (_, Err(_)) => false,
                }
            {
                port.is_reminder = true;
                port.doubt_status();
                self.dirty.insert(id);
            }
        }
    }

    /// The server dumps a network's entries for a port that is reported up on it, and only for one
    /// that it counts as this host's. It builds a dump for each such port, so one is sent.
    fn start_refresh(&mut self, limit: usize, now: Instant) -> Option<Request> {
        let wanted: BTreeSet<_> = self.peers.needing_dumps().collect();
        if wanted.is_empty() {
            return None;
        }
        let mut carriers = BTreeMap::new();
        for (&id, port) in &self.ports {
            let Ok(Live { presence, wiring: Some(wiring) }) = port.state else {
                continue;
            };
            let preference = match presence {
                // One that is due to be reported anyway makes the request cost nothing more.
                Presence::Bound => u8::from(!self.status.is_waiting(id)),
                Presence::Replicated | Presence::Leaving => 2,
                Presence::Arriving | Presence::Visiting => continue,
            };
            let is_up = port.is_open && matches!(port.told, Told::Up { .. });
            if is_up && wanted.contains(&wiring.vlan) && self.status.is_free(id, now) {
                let best = carriers.entry(wiring.vlan).or_insert((preference, id));
                *best = (preference, id).min(*best);
            }
        }
        let (segments, ports): (Vec<_>, Vec<_>) =
            carriers.into_iter().take(limit).map(|(vlan, (_, id))| (vlan, id)).unzip();
        segments.iter().for_each(|&vlan| self.peers.start_dump(vlan));
        (!ports.is_empty()).then(|| Request::Report(self.status.start_refresh(ports), segments))
    }
}
