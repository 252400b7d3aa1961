//! Packets that the switch sends to its controller.

use futures_util::StreamExt;
use neutron_lab::{PATIENCE, Signal};
use ovs_lib::flow::{Cookie, Field, Ledger, OfPort, PacketInReason, Subfield, TableId};
use ovs_lib::openflow::{PacketIn, Packets, Scope};
use tokio::time::timeout;

use crate::bench::{Bench, DATAGRAM, adds, flow, flows};
use crate::reconciler::settle;

async fn next(packets: &mut Packets) -> Option<PacketIn> {
    timeout(PATIENCE, packets.next()).await.expect("a packet, or the end, in time")
}

#[tokio::test]
async fn a_packet_comes_with_its_metadata_and_userdata() {
    let bench = Bench::new().await;
    bench.switch.ofctl("set-frags br0 drop");
    bench.switch.ofctl("add-meter br0 meter=4,pktps,band=type=drop,rate=1000");
    let mut packets = bench.bridge.packets().await.unwrap();
    let pipeline = flows([
        "udp actions=set_field:0x12345->reg3,set_field:9->tun_id,ct(zone=7,table=5)",
        "table=5,cookie=0xabc,udp actions=controller(max_len=20,userdata=01.02.03,meter_id=4)",
    ]);
    bench.bridge.commit(adds(pipeline)).await.unwrap();
    bench.inject("resubmit(,0)").await;

    let packet = next(&mut packets).await.unwrap();
    assert_eq!((&packet.frame[..], &packet.userdata[..]), (&DATAGRAM[..], &[1, 2, 3][..]));
    assert_eq!(
        (packet.in_port, packet.table, packet.cookie, packet.reason),
        (OfPort::LOCAL, TableId(5), Cookie(0xabc), PacketInReason::Action)
    );
    let fields = [Field::xreg(1), Field::reg(4), Field::TUN_ID, Field::CT_ZONE, Field::CT_TP_DST];
    assert_eq!(fields.map(|field| packet.read(field)), [0x12345, 0, 9, 7, 2000]);
    assert_eq!(packet.read(Subfield::new(Field::reg(3), 8, 8)), 0x23);
    assert_eq!(
        (packet.eth_src(), packet.eth_dst()),
        ("02:00:00:00:00:01".parse().ok(), "02:00:00:00:00:02".parse().ok())
    );
    assert_eq!(packet.read(Field::CT_STATE), 0x21);
    assert_eq!(bench.switch.ofctl("get-frags br0"), "drop");

    bench.switch.vsctl("del-br br0");
    assert_eq!(next(&mut packets).await, None);
}

#[tokio::test]
async fn a_slow_reader_loses_counted_packets_and_delays_no_change() {
    let bench = Bench::new().await;
    let mut slow = bench.bridge.packets().await.unwrap();
    let mut quick = bench.bridge.packets().await.unwrap();
    const BURST: usize = 50;
    let bursts = Packets::CAPACITY / BURST + 2;
    for _ in 0..bursts {
        bench.inject(&["controller"; BURST].join(",")).await;
        assert_eq!(timeout(PATIENCE, quick.by_ref().take(BURST).count()).await, Ok(BURST));
    }
    bench.bridge.commit(adds([flow("actions=drop")])).await.unwrap();
    assert_eq!((slow.dropped(), quick.dropped()), ((bursts * BURST - Packets::CAPACITY) as u64, 0));
    assert_eq!(next(&mut slow).await.unwrap().frame, DATAGRAM);
}

#[tokio::test]
async fn a_reconcilers_packets_carry_on_across_a_restart() {
    let mut bench = Bench::new().await;
    let (mut reconciler, mut ledger) = (bench.reconciler(Scope::all()), Ledger::default());
    ledger.set(0, [flow("udp actions=controller(userdata=07)")]);
    settle(&mut reconciler, &mut ledger).await;
    let mut packets = reconciler.packets();
    for restarts in [true, false] {
        settle(&mut reconciler, &mut ledger).await;
        bench.inject("resubmit(,0)").await;
        assert_eq!(next(&mut packets).await.unwrap().userdata, [7]);
        if restarts {
            bench.switch.restart_vswitchd(Signal::SIGKILL);
            bench.bridge = bench.connect().await;
        }
    }
    drop(reconciler);
    assert_eq!(next(&mut packets).await, None);
}
