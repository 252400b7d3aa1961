//! Whose names a guest can resolve, and what one guest's flood costs another.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use hickory_proto::rr::RecordType;
use neutron_lab::dhcp::{Client4, DISCOVER};
use neutron_lab::{Ini, PATIENCE, eventually, id};
use serde_json::json;

use crate::fixture::{CIDR, NAME_SERVER, Site, port_fields};
use crate::resolver::{
    OUTSIDE, ask, await_answer, connect, query, read, socket, summary, try_ask, write,
};

#[test]
fn a_guest_resolves_the_ports_of_its_own_network_and_no_others() {
    let site = Site::start(&Ini::new().set("securitygroup", "firewall_driver", "openvswitch"));
    let cloud = site.cloud();
    let (domain, dhcp) = (json!({"dns_domain": "own.test."}), json!({"enable_dhcp": true}));
    let networks = [cloud.network_with("vxlan", CIDR, domain, dhcp), site.network()];
    let elsewhere = |network: usize, n, name| {
        let fields = json!({"network_id": networks[network].id, "dns_name": name});
        cloud.create("port", port_fields(n, fields))
    };
    let database = elsewhere(0, 20, "db");
    // The two guests have the same MAC and IP address.
    let guests = networks.each_ref().map(|network| site.guest(network, 5, json!({})));
    cloud.boot(&guests);
    assert_eq!(
        guests.each_ref().map(|it| it.configure_by_dhcp()["domain"].clone()),
        ["own.test", "cloud.test"]
    );
    let [first, second] = guests.each_ref().map(|guest| socket(guest, "0.0.0.0", NAME_SERVER));

    await_answer(&first, "db.own.test.", "10.0.0.20");
    await_answer(&first, "db.cloud.test.", "10.0.0.20");
    // The resolver denies the name, which must not cost it its addresses.
    let mut stream = connect(&guests[0], NAME_SERVER);
    for (name, expected) in [("db.own.test.", ""), ("other.own.test.", "NXDomain")] {
        write(&mut stream, &query(name, RecordType::HTTPS));
        assert_eq!(summary(&read(&mut stream)), expected);
    }
    for name in ["db.own.test.", "db.cloud.test.", "db.", "host-10-0-0-20.cloud.test."] {
        await_answer(&second, name, "NXDomain");
    }
    elsewhere(1, 21, "db");
    await_answer(&second, "db.cloud.test.", "10.0.0.21");
    assert_eq!(summary(&ask(&first, "db.cloud.test.")), "10.0.0.20");
    cloud.update("port", id(&database), json!({"dns_name": "old"}));
    await_answer(&first, "db.cloud.test.", "NXDomain");
    await_answer(&first, "old.", "10.0.0.20");
    cloud.delete("port", id(&database));
    await_answer(&first, "old.", "NXDomain");

    // Each port has a cache of its own.
    let times_asked =
        || site.resolver.asked().iter().filter(|it| *it == "www.example.test.").count();
    await_answer(&first, "www.example.test.", OUTSIDE);
    let before = times_asked();
    await_answer(&first, "www.example.test.", OUTSIDE);
    assert_eq!(times_asked(), before);
    await_answer(&second, "www.example.test.", OUTSIDE);
    assert!(times_asked() > before);
    await_answer(&first, "broken.example.test.", "ServFail");

    // Neither a query from a forged address nor what is no query goes any further.
    guests[0].sh("ip address add 10.0.0.99/24 dev eth0");
    let forged = socket(&guests[0], "10.0.0.99", NAME_SERVER);
    first.send(b"no query").unwrap();
    assert!(try_ask(&forged, "forged.example.test.").is_none());
    eventually("both to be ignored", || site.count("dns_queries", "ignored") == 2);
    assert!(site.resolver.asked().iter().all(|it| !it.starts_with("forged") && it != "no query"));
}

/// Sets a flag when it is dropped, so that a failed test still ends its threads.
struct Raise<'a>(&'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn a_flood_holds_up_no_other_guests_answer_and_no_plug() {
    const RATE: u64 = 200;
    // No lookup of the flood ends while the test runs.
    let options = Ini::new().set("dns_forwarder", "upstream_dns_query_timeout", 3600).set(
        "dns_forwarder",
        "packet_rate_limit",
        RATE,
    );
    let site = Site::start(&options);
    let network = site.network();
    let [flooder, neighbour, newcomer] = [5, 6, 7].map(|n| site.guest(&network, n, json!({})));
    site.cloud().boot([&flooder, &neighbour]);
    let [loud, quiet] = [&flooder, &neighbour].map(|guest| {
        guest.configure_by_dhcp();
        socket(guest, "0.0.0.0", NAME_SERVER)
    });
    await_answer(&loud, "host-10-0-0-6.", "10.0.0.6");
    await_answer(&quiet, "host-10-0-0-5.", "10.0.0.5");
    quiet.set_read_timeout(Some(PATIENCE)).unwrap();

    let offers = site.count("dhcp_messages", "offer");
    let (is_over, start) = (AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        let _end = Raise(&is_over);
        scope.spawn(|| {
            let client = Client4::new(&flooder, 5);
            for n in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                let query = query(&format!("silent{n}.example.test."), RecordType::A);
                let _ = loud.send(&query.to_vec().unwrap());
                // Its wait paces the flood, so that the lab's one switch thread can still forward.
                client.send(DISCOVER, None, &[], Duration::from_millis(1));
            }
        });
        eventually("the flooder to use up its share", || site.count("dns_queries", "busy") > RATE);

        // Nothing is asked twice, so nothing may be lost.
        for n in 0..20 {
            let answer = try_ask(&quiet, &format!("name{n}.example.test."));
            assert_eq!(answer.as_ref().map(summary).as_deref(), Some(OUTSIDE));
        }
        assert_eq!(Client4::new(&neighbour, 6).lease_at_once().address, "10.0.0.6");
        site.cloud().boot([&newcomer]);
        assert_eq!(newcomer.lease()["ip"], "10.0.0.7");
    });

    let counts = [site.count("dhcp_messages", "offer") - offers, site.count("dns_queries", "busy")];
    let seconds = start.elapsed().as_secs() + 3;
    assert!(counts[0] <= 50 * seconds && counts[1] <= RATE * seconds, "{counts:?} in {seconds} s");
    assert_eq!(site.resolver.asked().iter().filter(|name| name.starts_with("silent")).count(), 64);
}
