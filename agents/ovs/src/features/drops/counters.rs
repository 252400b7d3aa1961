//! Reads the datapath's counters, and tells what they have gained.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use agent_pipeline::firewall::drops::{Reason, read_counter};
use agent_pipeline::firewall::iptables::Device;
use agent_pipeline::qos;
use agent_pipeline::tables::int;
use neutron_types::PortId;
use ovs_lib::flow::{FlowFilter, MeterId, OfPort};
use ovs_lib::openflow::{self, Connection};

use super::METERS;
use super::journal::Stream;
use crate::hybrid;

/// The switch gives ages in whole milliseconds, by a clock that it reads only now and then.
const AGE_SLACK: Duration = Duration::from_millis(250);

/// The live ports, for the counters that do not hold a port's id.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Roster {
    /// Each with its OpenFlow port, and whether iptables filters it.
    pub(super) ports: BTreeMap<PortId, (OfPort, bool)>,
    /// Whether iptables has no rules that take samples.
    pub(super) is_silent: bool,
}

impl Roster {
    pub(super) fn uses_iptables(&self) -> bool {
        self.ports.values().any(|&(_, has_iptables)| has_iptables)
    }

    pub(super) fn behind(&self, device: Device) -> Option<PortId> {
        let mut ports = self.ports.range(device.ports());
        ports.find(|(_, (_, has_iptables))| *has_iptables).map(|(&id, _)| id)
    }

    fn at(&self, ofport: OfPort) -> Option<PortId> {
        self.ports.iter().find(|(_, (number, _))| *number == ofport).map(|(&id, _)| id)
    }
}

/// A stream, and the meter if that is what counts it.
type Counter = (Stream, Option<MeterId>);

/// The value of each counter that is not zero, and its age if that is known.
pub(super) type Values = Vec<(Counter, u64, Option<Duration>)>;

/// The switch's counters, and whether it has any meter for samples.
pub(super) async fn read_switch(
    bridge: &Connection,
    roster: &Roster,
    has_qos: bool,
) -> Result<(Values, bool), openflow::Error> {
    let mut values = Values::new();
    for flow in bridge.dump_flow_stats(&FlowFilter::all().table(int::DROP_COUNTERS)).await? {
        let value = |(port, cause, packets)| (((port, cause), None), packets, Some(flow.age));
        values.extend(read_counter(&flow).map(value));
    }
    let meters = match bridge.meter_stats().await {
        // The switch has no meters at all.
        Err(openflow::Error::Refused { .. }) => Vec::new(),
        meters => meters?,
    };
    for meter in meters.iter().filter(|_| has_qos) {
        let (ofport, direction) = qos::meter_subject(meter.meter);
        let packets = meter.exceeded.iter().map(|band| band.packets).sum();
        if packets > 0
            && let Some(port) = roster.at(ofport)
        {
            let counter = ((port, (direction, Reason::Limit)), Some(meter.meter));
            values.push((counter, packets, Some(meter.age)));
        }
    }
    Ok((values, meters.iter().any(|meter| METERS.contains(&meter.meter))))
}

/// `before` names the ports that have just left, whose rules may not have gone yet.
pub(super) async fn read_netfilter(
    roster: &Roster,
    before: &Last,
) -> Result<Values, hybrid::Error> {
    let known = |device: Device| before.ports().find(|port| device.ports().contains(port));
    let drops = hybrid::log::counts().await?.drops.into_iter();
    let values = drops.filter_map(|((device, cause), packets)| {
        Some((((roster.behind(device).or_else(|| known(device))?, cause), None), packets, None))
    });
    Ok(values.collect())
}

/// The last reading of one source of counters.
#[derive(Debug, Default)]
pub(super) struct Last {
    values: BTreeMap<Counter, u64>,
    /// When it ended.
    pub(super) time: Option<Instant>,
}

impl Last {
    pub(super) fn ports(&self) -> impl Iterator<Item = PortId> {
        self.values.keys().map(|&((port, _), _)| port)
    }

    /// Takes in a reading that ran from `start` to `end`, and returns what each stream has gained.
    pub(super) fn update(
        &mut self,
        values: Values,
        (start, end): (Instant, Instant),
    ) -> Vec<(Stream, u64)> {
        let interval = self.time.replace(end).map(|last| start.saturating_duration_since(last));
        let before = std::mem::take(&mut self.values);
        let mut gains = Vec::new();
        for (counter, value, age) in values {
            // A counter starts again when it has expired, or when the switch has restarted.
            let is_new = age.zip(interval).is_some_and(|(age, since)| age + AGE_SLACK < since);
            let last = before.get(&counter).filter(|&&last| !is_new && last <= value);
            let gain = value - last.unwrap_or(&0);
            gains.extend((gain > 0).then_some((counter.0, gain)));
            self.values.insert(counter, value);
        }
        gains
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::features::drops::journal::tests::stream;

    #[test]
    fn a_counter_that_starts_again_loses_and_repeats_nothing() {
        let (mut last, start) = (Last::default(), Instant::now());
        let mut read = |second, counter: Option<(u64, Option<u64>)>| {
            let now = start + Duration::from_secs(second);
            let values =
                counter.map(|(n, age)| ((stream(1), None), n, age.map(Duration::from_secs)));
            last.update(Vec::from_iter(values), (now, now)).iter().map(|gain| gain.1).sum::<u64>()
        };
        assert_eq!(read(0, Some((10, Some(1)))), 10);
        assert_eq!(read(5, Some((10, Some(6)))), 0);
        assert_eq!(read(9, Some((25, Some(10)))), 15);
        assert_eq!(read(5000, Some((40, Some(30)))), 40, "it is younger than the last reading");
        assert_eq!(read(5001, Some((3, None))), 3, "it has fallen");
        assert_eq!((read(5002, None), read(5003, Some((8, None)))), (0, 8), "it was away");
    }
}
