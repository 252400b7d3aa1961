//! What the server has yet to be told about each port, and in which order.
//!
//! Reports merge by port, so the queue never holds more than one entry for each. A port is in at
//! most one call at a time, which keeps its reports in order on a server that runs calls in parallel.

use std::collections::HashMap;
use std::time::Instant;

use net_support::Backoff;
use neutron_types::PortId;

/// What one call tells the server about all its ports.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    Down,
    Up,
    /// Up, with a request for the forwarding entries of each port's network.
    UpAndRefresh,
}

/// One call's worth of reports.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Report {
    pub(crate) status: Status,
    pub(crate) ports: Vec<PortId>,
}

#[derive(Debug, Default)]
pub(crate) struct StatusQueue {
    entries: HashMap<PortId, Entry>,
    arrivals: u64,
}

#[derive(Debug, Default)]
struct Entry {
    /// Goes before `up`: Nova waits for the change of status when it plugs a port again.
    down: bool,
    up: bool,
    /// Whether the port is still wired, so that an "up" that failed is worth repeating.
    wired: bool,
    in_flight: bool,
    arrival: u64,
    retry: Backoff,
}

impl Entry {
    fn next(&self, now: Instant) -> Option<Status> {
        match self {
            _ if self.in_flight || !self.retry.is_ready(now) => None,
            Self { down: true, .. } => Some(Status::Down),
            Self { up: true, .. } => Some(Status::Up),
            _ => None,
        }
    }

    fn is_idle(&self) -> bool {
        !(self.down || self.up || self.in_flight)
    }
}

impl StatusQueue {
    pub(crate) fn up(&mut self, port: PortId) {
        let entry = self.entry(port);
        (entry.up, entry.wired) = (true, true);
    }

    pub(crate) fn down(&mut self, port: PortId) {
        let entry = self.entry(port);
        (entry.down, entry.up, entry.wired) = (true, false, false);
    }

    /// Takes back an "up" that has stopped being true.
    pub(crate) fn withdraw(&mut self, port: PortId) {
        if let Some(entry) = self.entries.get_mut(&port) {
            (entry.up, entry.wired) = (false, false);
            self.prune(port);
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether a report of this port is waiting or on its way.
    pub(crate) fn has(&self, port: PortId) -> bool {
        self.entries.contains_key(&port)
    }

    pub(crate) fn is_failing(&self, port: PortId) -> bool {
        self.entries.get(&port).is_some_and(|entry| entry.retry.has_failed())
    }

    /// Whether a report of this port is waiting or on its way, and has not failed three times.
    pub(crate) fn is_expected(&self, port: PortId) -> bool {
        self.entries.get(&port).is_some_and(|entry| entry.retry.failures() < 3)
    }

    /// Whether an "up" has yet to be sent for any port.
    pub(crate) fn has_waiting(&self) -> bool {
        self.entries.values().any(|entry| entry.up)
    }

    /// Whether an "up" has yet to be sent for this port.
    pub(crate) fn is_waiting(&self, port: PortId) -> bool {
        self.entries.get(&port).is_some_and(|entry| entry.up)
    }

    /// Whether an "up" could be sent for this port now.
    pub(crate) fn is_free(&self, port: PortId, now: Instant) -> bool {
        self.entries.get(&port).is_none_or(|entry| entry.next(now) == Some(Status::Up))
    }

    /// Starts a refresh through ports that are [free](Self::is_free). It also reports them up.
    pub(crate) fn start_refresh(&mut self, ports: Vec<PortId>) -> Report {
        ports.iter().for_each(|&port| self.up(port));
        self.start(Report { status: Status::UpAndRefresh, ports })
    }

    /// Starts a call for the longest-waiting port, and others with the same news.
    pub(crate) fn start_next(&mut self, limit: usize, now: Instant) -> Option<Report> {
        let due = |(&port, entry): (_, &Entry)| {
            Some((entry.retry.failures(), entry.arrival, port, entry.next(now)?))
        };
        let mut ready: Vec<_> = self.entries.iter().filter_map(due).collect();
        ready.sort_unstable_by_key(|&(failures, arrival, ..)| (failures, arrival));
        // Ports that failed travel apart, and in ever smaller calls, until one that fails its whole
        // call is alone in it.
        let &(failures, _, _, status) = ready.first()?;
        let limit = limit.checked_shr(failures.saturating_sub(1)).unwrap_or(0).max(1);
        let alike = ready.iter().filter(|other| (other.0, other.3) == (failures, status));
        let ports = alike.map(|&(_, _, port, _)| port).take(limit).collect();
        Some(self.start(Report { status, ports }))
    }

    /// Ends a call. Each port that `failed` is tried again later, on its own schedule.
    pub(crate) fn finish(&mut self, report: &Report, failed: &[PortId], now: Instant) {
        // Ports that have failed equally often share one delay, so that they stay in one call.
        let mut delayed = None;
        for &port in &report.ports {
            let entry = self.entry(port);
            entry.in_flight = false;
            if failed.contains(&port) {
                entry.retry.failed(now);
                let first = *delayed.get_or_insert(entry.retry);
                if first.failures() == entry.retry.failures() {
                    entry.retry = first;
                }
                match report.status {
                    Status::Down => entry.down = true,
                    Status::Up | Status::UpAndRefresh => entry.up |= entry.wired,
                }
            } else {
                entry.retry.reset();
            }
            self.prune(port);
        }
    }

    /// Ends every wait, because what made the calls fail has gone.
    pub(crate) fn retry_now(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.retry.reset());
    }

    pub(crate) fn next_retry(&self, now: Instant) -> Option<Instant> {
        self.entries.values().filter_map(|entry| entry.retry.pending(now)).min()
    }

    fn start(&mut self, report: Report) -> Report {
        for &port in &report.ports {
            let entry = self.entry(port);
            entry.in_flight = true;
            match report.status {
                Status::Down => entry.down = false,
                Status::Up | Status::UpAndRefresh => entry.up = false,
            }
        }
        report
    }

    fn entry(&mut self, port: PortId) -> &mut Entry {
        self.entries.entry(port).or_insert_with(|| {
            self.arrivals += 1;
            Entry { arrival: self.arrivals, ..Entry::default() }
        })
    }

    fn prune(&mut self, port: PortId) {
        if self.entries.get(&port).is_some_and(Entry::is_idle) {
            self.entries.remove(&port);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: PortId = PortId::from_u128(1);
    const B: PortId = PortId::from_u128(2);

    fn report(status: Status, ports: &[PortId]) -> Report {
        Report { status, ports: ports.to_vec() }
    }

    #[test]
    fn a_port_plugged_again_goes_down_and_only_then_up() {
        let (mut queue, now) = (StatusQueue::default(), Instant::now());
        queue.down(A);
        queue.up(A);
        let first = queue.start_next(20, now).unwrap();
        assert_eq!(first, report(Status::Down, &[A]));
        assert_eq!(queue.start_next(20, now), None);
        assert!(!queue.is_free(A, now));
        queue.finish(&first, &[], now);
        assert_eq!(queue.start_next(20, now), Some(report(Status::Up, &[A])));
    }

    #[test]
    fn a_thousand_ports_go_in_bounded_calls_and_only_the_failed_call_is_repeated() {
        let (mut queue, now) = (StatusQueue::default(), Instant::now());
        (0..1000).for_each(|n| queue.up(PortId::from_u128(n)));
        let calls: Vec<_> = std::iter::from_fn(|| queue.start_next(20, now)).collect();
        assert_eq!(calls.iter().map(|call| call.ports.len()).collect::<Vec<_>>(), [20; 50]);
        for (index, call) in calls.iter().enumerate() {
            queue.finish(call, if index == 7 { &call.ports } else { &[] }, now);
        }
        assert_eq!(queue.start_next(20, now), None);
        let later = queue.next_retry(now).unwrap();
        assert_eq!(queue.start_next(20, later).as_ref(), Some(&calls[7]));
        assert_eq!(queue.start_next(20, later), None);
    }

    #[test]
    fn a_failing_port_does_not_share_a_call_with_a_new_one() {
        let (mut queue, now) = (StatusQueue::default(), Instant::now());
        queue.up(A);
        let call = queue.start_next(20, now).unwrap();
        queue.finish(&call, &[A], now);
        queue.up(B);
        let later = queue.next_retry(now).unwrap();
        assert_eq!(queue.start_next(20, later), Some(report(Status::Up, &[B])));
        assert_eq!(queue.start_next(20, later), Some(report(Status::Up, &[A])));
    }

    #[test]
    fn a_port_that_fails_its_whole_call_ends_up_alone() {
        let (mut queue, mut now) = (StatusQueue::default(), Instant::now());
        (0..20).for_each(|n| queue.up(PortId::from_u128(n)));
        for _ in 0..7 {
            while let Some(call) = queue.start_next(20, now) {
                queue.finish(&call, if call.ports.contains(&A) { &call.ports } else { &[] }, now);
            }
            now += std::time::Duration::from_secs(60);
        }
        assert_eq!(queue.entries.keys().collect::<Vec<_>>(), [&A]);
    }

    #[test]
    fn a_failed_up_is_not_repeated_for_a_port_that_was_cut_meanwhile() {
        let (mut queue, now) = (StatusQueue::default(), Instant::now());
        queue.up(A);
        let call = queue.start_next(20, now).unwrap();
        queue.withdraw(A);
        queue.finish(&call, &[A], now);
        assert!(queue.entries.is_empty());
    }
}
