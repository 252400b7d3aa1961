//! The counters of ports, tables, meters and groups.

use neutron_lab::{Guest, eventually};
use ovs_lib::flow::{FlowMod, MeterId, OfPort, TableId};
use ovs_lib::openflow::{Meter, MeterUnit, Traffic};

use crate::bench::{Bench, DATAGRAM, flow};

#[tokio::test]
async fn counters_agree_with_the_packets_that_were_sent() {
    const SENT: u64 = 5;

    let bench = Bench::new().await;
    let guest = Guest::new(&bench.switch, "tap1", "02:00:00:00:00:02");
    bench.switch.connect("br0", &guest);
    let port = OfPort::new(bench.switch.ofport("tap1").unwrap());
    let meter = Meter::new(MeterId(3), MeterUnit::Packets, 1000).with_stats();
    bench.bridge.add_meter(&meter).await.unwrap();
    let group = format!("group_id=8,type=all,bucket=output:{port}").parse().unwrap();
    let changes = [FlowMod::SetGroup(group), flow("table=7,udp actions=meter:3,group:8").into()];
    bench.bridge.commit(changes).await.unwrap();
    for _ in 0..SENT {
        bench.inject("resubmit(,6),resubmit(,7)").await;
    }
    eventually("the counters", || {
        bench.switch.ofctl("dump-group-stats br0").contains(&format!("packet_count={SENT}"))
    });
    let traffic = Traffic { packets: SENT, bytes: SENT * DATAGRAM.len() as u64 };

    let tables = bench.bridge.table_stats().await.unwrap();
    let counts =
        [6, 7].map(|n| (tables[n].table, tables[n].flows, tables[n].lookups, tables[n].matches));
    assert_eq!(counts, [(TableId(6), 0, SENT, 0), (TableId(7), 1, SENT, SENT)]);

    let [group] = &bench.bridge.group_stats().await.unwrap()[..] else { panic!("one group") };
    assert_eq!((group.group.0, group.flows, group.traffic), (8, 1, traffic));
    assert_eq!(group.buckets, [traffic]);

    let [found] = &bench.bridge.meter_stats().await.unwrap()[..] else { panic!("one meter") };
    assert_eq!((found.meter, found.flows, found.offered), (meter.id, 1, traffic));
    assert_eq!(found.exceeded, [Traffic::default()]);

    // The host's own stack may speak on the device too, so its counters are only bracketed.
    let sent = || {
        let text = bench.switch.ofctl(&format!("dump-ports br0 {port}"));
        let count = text.split_once("tx pkts=").and_then(|(_, rest)| rest.split(',').next());
        count.unwrap().parse::<u64>().ok()
    };
    let (before, ports, after) = (sent(), bench.bridge.port_stats().await.unwrap(), sent());
    let stats = ports.iter().find(|stats| stats.port == port).unwrap();
    assert!(before >= Some(SENT) && (before..=after).contains(&stats.sent.packets), "{stats:?}");
    assert!(stats.sent.bytes >= Some(traffic.bytes) && stats.sent.errors == Some(0), "{stats:?}");
    assert_eq!(ports.len(), 2);
}
