//! Our bytes, as `ovs-ofctl ofp-print` reads them.

use neutron_lab::Node;
use ovs_lib::flow::{Action, Cookie, FlowFilter, FlowMod, MeterId, OfPort, TableId};
use ovs_lib::openflow::codec::{BundleStep, Request};
use ovs_lib::openflow::{Meter, MeterUnit};

use crate::bench::{DATAGRAM, flow};

#[test]
fn ofp_print_reads_every_request_as_it_was_meant() {
    let node = Node::new("codec");
    let add = flow("cookie=7,table=2,priority=9,idle_timeout=3,hard_timeout=4,udp actions=3");
    let strict = FlowMod::DeleteStrict(add.key.clone());
    let filter = FlowFilter::all().table(TableId(20)).matching("dl_vlan=5".parse().unwrap());
    let loose = FlowMod::Delete(filter.clone().cookie(Cookie(7)));
    let packets = Meter::new(MeterId(4), MeterUnit::Packets, 100).with_burst(20);
    let kilobits = Meter::new(MeterId(4), MeterUnit::Kilobits, 100);
    for (request, expected) in [
        (Request::Hello, "OFPT_HELLO (OF1.4) (xid=0x2a): version bitmap: 0x05"),
        (Request::Echo(b"hi"), "OFPT_ECHO_REQUEST (OF1.4) (xid=0x2a): 2 bytes"),
        (Request::EchoReply(b"hi"), "OFPT_ECHO_REPLY (OF1.4) (xid=0x2a): 2 bytes"),
        (Request::Features, "OFPT_FEATURES_REQUEST (OF1.4)"),
        (Request::Barrier, "OFPT_BARRIER_REQUEST (OF1.4)"),
        (Request::Bundle(1, BundleStep::Open), "0x1 type=OPEN_REQUEST flags=atomic ordered"),
        (Request::Bundle(1, BundleStep::Commit), "0x1 type=COMMIT_REQUEST flags=atomic ordered"),
        (Request::Bundle(1, BundleStep::Discard), "0x1 type=DISCARD_REQUEST flags=atomic ordered"),
        (
            Request::BundleAdd(1, &add.into()),
            "bundle_id=0x1 flags=atomic ordered OFPT_FLOW_MOD (OF1.4) (xid=0x2a): \
             ADD table:2 priority=9,udp cookie:0x7 idle:3 hard:4 actions=output:3",
        ),
        (Request::BundleAdd(1, &strict), "DEL_STRICT table:2 priority=9,udp actions=drop"),
        (
            Request::BundleAdd(1, &loose),
            "DEL table:20 priority=0,dl_vlan=5 cookie:0x7/0xffffffffffffffff",
        ),
        (Request::DumpFlows(&filter), "OFPST_FLOW request (OF1.4) (xid=0x2a): table=20 dl_vlan=5"),
        (Request::MonitorFlows(3), "id=3 flags=add,delete,modify"),
        (
            Request::AddMeter(&packets),
            "ADD meter=4 pktps burst bands= type=drop rate=100 burst_size=20",
        ),
        (Request::ModifyMeter(&kilobits), "MOD meter=4 kbps bands= type=drop rate=100"),
        (Request::DeleteMeter(MeterId(4)), "DEL meter=4"),
        (Request::DumpMeters, "OFPST_METER_CONFIG request (OF1.4) (xid=0x2a): meter=all"),
        (Request::DumpPorts, "OFPST_PORT_DESC request (OF1.4) (xid=0x2a): port=ANY"),
        (Request::FlushConntrackZone(12), "NXT_CT_FLUSH_ZONE (OF1.4) (xid=0x2a): zone_id=12"),
        (
            Request::PacketOut(OfPort::CONTROLLER, &[Action::NORMAL], &DATAGRAM),
            "in_port=CONTROLLER actions=NORMAL data_len=42",
        ),
    ] {
        let mut bytes = Vec::new();
        request.encode(42, &mut bytes).unwrap();
        let hex = String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
        let printed = node.sh(&format!("ovs-ofctl ofp-print {hex}"));
        let printed = Vec::from_iter(printed.split_whitespace()).join(" ");
        assert!(printed.contains(expected) && !printed.contains("***"), "{expected}\n{printed}");
    }
}
