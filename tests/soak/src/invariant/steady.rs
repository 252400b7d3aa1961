//! Steady allowed traffic loses nothing, except to a fault of a switch or a link on its way.
//!
//! The switch's faults include those of its database, deleted flows, a fresh start, and the time in
//! which upstream's agent takes its host over. The userspace datapath may also lose a few lone
//! datagrams in tunnels, as `Steady::audit` says.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use neutron_lab::{Datapath, stretched};

use super::{Invariant, Verdict};
use crate::clock::{Moment, Period};
use crate::model::{GuestId, HostId, Model, NetworkType};
use crate::plan::faults::Link;
use crate::plan::fixture::STREAMS;

/// A fault also takes the datagrams that were on their way when it began.
const IN_FLIGHT: Duration = Duration::from_millis(500);
/// An outage ends when its streams have lost nothing for this long.
const PROOF: Duration = Duration::from_millis(500);
/// Two losses that are closer than this are a gap.
const APART: Duration = Duration::from_millis(90);
/// Over a run, this many plugs excuse one stray loss. It leaves room for chance above the worst
/// rate seen on two cores, and so do the first few.
const PLUGS_PER_STRAY: usize = 8;
const FIRST_STRAYS: usize = 3;

/// A datagram that has not arrived by then is lost.
pub(crate) fn overdue() -> Duration {
    stretched(Duration::from_secs(2))
}

/// What a fault touches.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Scope {
    Switch(HostId),
    Link(HostId, Link),
}

struct Stream {
    hosts: [HostId; 2],
    /// The link between the hosts, unless they are the same.
    link: Option<Link>,
    /// When each datagram that has not arrived was sent.
    pending: BTreeSet<Moment>,
    newest_arrived: Moment,
    arrived: u64,
}

impl Stream {
    fn is_within(&self, scope: Scope) -> bool {
        match scope {
            Scope::Switch(host) => self.hosts.contains(&host),
            Scope::Link(host, link) => self.hosts.contains(&host) && self.link == Some(link),
        }
    }

    fn has_flowed_since(&self, since: Moment) -> bool {
        let start = self.newest_arrived - stretched(PROOF);
        start >= since && self.pending.range(start..self.newest_arrived).next().is_none()
    }
}

#[derive(Default)]
pub(crate) struct Steady {
    streams: BTreeMap<(GuestId, GuestId), Stream>,
    outages: Vec<(Scope, Period)>,
    excused: usize,
    strays: usize,
    plugs: usize,
}

impl Steady {
    /// Starts the streams, unless they run.
    pub(crate) fn start(&mut self, model: &Model) {
        for (from, to) in STREAMS {
            let hosts = [from, to].map(|guest| model.guests[&guest].host);
            let link = match model.networks[&model.guests[&from].network].kind {
                _ if hosts[0] == hosts[1] => None,
                NetworkType::Vlan => Some(Link::Physical),
                _ => Some(Link::Underlay),
            };
            let (pending, newest_arrived, arrived) = Default::default();
            let stream = Stream { hosts, link, pending, newest_arrived, arrived };
            self.streams.entry((from, to)).or_insert(stream);
        }
    }

    /// Records a datagram on each stream, for the caller to send.
    pub(crate) fn send(&mut self, now: Moment) -> Vec<(GuestId, GuestId)> {
        self.streams.values_mut().for_each(|stream| stream.pending.extend([now]));
        self.streams.keys().copied().collect()
    }

    /// Returns how many of the stream's datagrams have arrived.
    pub(crate) fn receive(&mut self, ends: (GuestId, GuestId), sent: Moment) -> u64 {
        let Some(stream) = self.streams.get_mut(&ends) else { return 0 };
        stream.arrived += u64::from(stream.pending.remove(&sent));
        stream.newest_arrived = stream.newest_arrived.max(sent);
        stream.arrived
    }

    pub(crate) fn begin_outage(&mut self, scope: Scope, now: Moment) -> usize {
        self.outages.push((scope, Period { start: now - stretched(IN_FLIGHT), end: None }));
        self.outages.len() - 1
    }

    /// Ends an outage, if its streams have flowed since its cause was `mended`.
    pub(crate) fn end_outage(
        &mut self,
        index: usize,
        mended: Moment,
        now: Moment,
    ) -> Result<(), String> {
        let (scope, period) = &mut self.outages[index];
        let mut streams = self.streams.iter().filter(|(_, stream)| stream.is_within(*scope));
        if let Some((ends, _)) = streams.find(|(_, stream)| !stream.has_flowed_since(mended)) {
            return Err(format!("the stream {ends:?} has not recovered from a fault of {scope:?}"));
        }
        period.end = Some(now);
        Ok(())
    }

    /// Accounts for each datagram that is overdue.
    ///
    /// The userspace datapath now and then drops a tunnel's datagram when a device comes or goes.
    /// So the tunnels may lose lone datagrams, though never more than there were `plugs`.
    pub(crate) fn audit(&mut self, plugs: usize, now: Moment) -> Verdict {
        let (mut strays, mut is_tolerable, mut evidence) = (0, true, String::new());
        for (ends, stream) in &mut self.streams {
            let recent = stream.pending.split_off(&(now - overdue()));
            let late = std::mem::replace(&mut stream.pending, recent);
            let (excused, lost): (Vec<_>, Vec<_>) = late.into_iter().partition(|&sent| {
                let mut outages = self.outages.iter();
                outages.any(|&(scope, time)| stream.is_within(scope) && time.overlaps(sent, sent))
            });
            self.excused += excused.len();
            if lost.is_empty() {
                continue;
            }
            strays += lost.len();
            is_tolerable &= stream.link == Some(Link::Underlay)
                && Datapath::current() == Datapath::Userspace
                && lost.windows(2).all(|pair| pair[0] + APART < pair[1]);
            let times: Vec<_> = lost.iter().take(20).map(Moment::to_string).collect();
            let (hosts, link, count) = (stream.hosts, stream.link, lost.len());
            evidence += &format!("\n  {ends:?}, {hosts:?}, {link:?}: {count}, {}", times.join(" "));
        }
        self.strays += strays;
        self.plugs += plugs;
        let is_rare = self.strays <= FIRST_STRAYS + self.plugs / PLUGS_PER_STRAY;
        if !is_tolerable || strays > plugs || !is_rare {
            let text = format!("streams lost datagrams, during {plugs} plugs:{evidence}");
            return Err(Invariant::Steady.broken(text));
        }
        Ok(())
    }
}

impl fmt::Display for Steady {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { excused, strays, plugs, .. } = self;
        let arrived: u64 = self.streams.values().map(|stream| stream.arrived).sum();
        write!(
            out,
            "streams: {arrived} datagrams arrived, {excused} lost to faults on their way, "
        )?;
        write!(out, "{strays} strayed in tunnels during {plugs} plugs and unplugs")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Pace;
    use crate::plan::tests::planner;

    const TUNNEL: usize = 0;
    const VLAN: usize = 3;
    const LOCAL: usize = 6;

    /// Runs the streams for 100 ticks, of which one stream loses some. An outage lasts from tick
    /// 40 to tick 60.
    fn passes(stream: usize, lost: &[u64], plugs: usize, outage: Option<Scope>) -> bool {
        let (mut model, mut steady) = (Model::default(), Steady::default());
        let first = planner(0, Pace::SOAK).next().unwrap();
        first.episodes[0].before.iter().for_each(|action| model.apply(action));
        steady.start(&model);
        let at = |tick| Moment(tick * 50);
        for tick in 0..100 {
            for ends in steady.send(at(tick)) {
                if ends != STREAMS[stream] || !lost.contains(&tick) {
                    steady.receive(ends, at(tick));
                }
            }
        }
        if let Some(scope) = outage {
            let index = steady.begin_outage(scope, at(40));
            let is_too_soon = steady.end_outage(index, at(95), at(99)).is_err();
            assert_eq!(is_too_soon, !matches!(scope, Scope::Link(_, Link::Management)));
            steady.end_outage(index, at(50), at(60)).unwrap();
        }
        steady.audit(plugs, at(100) + overdue()).is_ok()
    }

    #[test]
    fn only_a_tunnel_may_lose_a_lone_datagram_to_a_plug() {
        assert!(passes(VLAN, &[], 0, None) && passes(TUNNEL, &[5, 50], 2, None));
        assert!(!passes(TUNNEL, &[5, 50], 1, None) && !passes(TUNNEL, &[5, 6], 9, None));
        assert!(passes(TUNNEL, &[2, 4, 6, 8], 8, None) && !passes(TUNNEL, &[2, 4, 6, 8], 7, None));
        assert!(!passes(VLAN, &[5], 9, None) && !passes(LOCAL, &[5], 9, None));
    }

    #[test]
    fn a_fault_excuses_only_its_own_time_and_path() {
        let [switch, elsewhere] = [1, 3].map(|host| Some(Scope::Switch(HostId(host))));
        assert!(passes(VLAN, &[45, 46], 0, switch) && !passes(VLAN, &[45], 0, elsewhere));
        assert!(!passes(VLAN, &[20], 0, switch) && !passes(VLAN, &[70], 0, switch));
        let cut = |stream, link| passes(stream, &[45], 0, Some(Scope::Link(HostId(1), link)));
        assert!(cut(VLAN, Link::Physical) && cut(TUNNEL, Link::Underlay));
        assert!(!cut(VLAN, Link::Underlay) && !cut(LOCAL, Link::Physical));
        assert!(!cut(TUNNEL, Link::Management));
    }
}
