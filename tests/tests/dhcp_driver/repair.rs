//! Whatever is left half made or is damaged, the next pass puts right.

use std::fs;
use std::io::{BufRead, BufReader};
use std::time::Duration;

use dhcp_driver::{Outcome, Settings};
use neutron_lab::dhcp::Client4;
use neutron_lab::{Node, Signal, Switch, eventually};

use crate::fixture::{
    Agent, add_port, add_subnet, as_is, double, network, on_host, on_host_with_double,
};

#[test]
fn each_kind_of_damage_is_repaired_with_the_least_disturbance() {
    on_host(as_is, |host| {
        host.enable();
        let client = Client4::new(&host.guest(5), 5);
        let (netns, tap, dir) = (host.namespace_name(), host.tap(), host.path(""));
        let state = || {
            let kernel = format!(
                "ip -n {netns} -br -4 address; ip -n {netns} route
                 ip netns exec {netns} cat /sys/class/net/{tap}/{{mtu,address}}
                 ip netns exec {netns} sysctl -n net.ipv6.conf.{tap}.accept_ra net.ipv4.ip_nonlocal_bind
                 ip netns exec {netns} iptables -t mangle -S
                 ovs-vsctl get Interface {tap} type external_ids; cd {}; ls -A; cat interface host",
                dir.display()
            );
            host.switch.sh(&kernel).replace("UNKNOWN", "UP     ")
        };
        let right = state();

        for (damage, outcome) in [
            ("ip -n $netns address flush dev $tap", Outcome::Unchanged),
            ("ip -n $netns address add 10.7.0.1/24 dev $tap", Outcome::Unchanged),
            (
                "ip -n $netns address change 10.0.0.2/24 dev $tap valid_lft 99 preferred_lft 99",
                Outcome::Unchanged,
            ),
            (
                "ip -n $netns link set $tap down mtu 1300; ip -n $netns link set lo down",
                Outcome::Unchanged,
            ),
            // Ours is now secondary to an address that must go.
            (
                "ip netns exec $netns sysctl net.ipv4.conf.{all,$tap}.promote_secondaries=0
                 ip -n $netns -4 address flush dev $tap
                 for last in 9 2; do ip -n $netns address add 10.0.0.$last/24 dev $tap; done",
                Outcome::Unchanged,
            ),
            ("ip -n $netns route replace default via 10.0.0.9", Outcome::Unchanged),
            ("rm interface pid", Outcome::Unchanged),
            ("echo br-int > interface", Outcome::Unchanged),
            ("echo damaged > host; echo half > .host.new", Outcome::Reloaded),
            ("rm -r $PWD", Outcome::Restarted),
            ("ip -n $netns link set $tap address 02:00:00:00:00:99", Outcome::Restarted),
            ("ip -n $netns link set $tap netns 1", Outcome::Restarted),
            ("ovs-vsctl del-port $tap", Outcome::Restarted),
            ("ovs-vsctl set Interface $tap external_ids:iface-id=other", Outcome::Restarted),
            ("ip netns delete $netns", Outcome::Restarted),
            ("umount /run/netns/$netns", Outcome::Restarted),
        ] {
            host.switch.sh(&format!("netns={netns} tap={tap}; cd {}; {damage}", dir.display()));
            assert_eq!(host.enable(), outcome, "{damage}");
            assert_eq!(state(), right, "{damage}");
            assert_eq!(host.read("pid"), format!("{}\n", host.pid("dnsmasq")), "{damage}");
            client.lease();
        }
    });
}

#[test]
fn a_dnsmasq_that_no_pid_file_names_is_not_left_running() {
    on_host(as_is, |host| {
        host.enable();
        fs::remove_file(host.path("pid")).unwrap();
        host.restart_agent();
        host.enable();
        assert_eq!(host.read("pid"), format!("{}\n", host.pid("dnsmasq")));

        fs::remove_file(host.path("pid")).unwrap();
        host.restart_agent();
        host.agent.disable(&host.network);
        host.assert_nothing_left();
    });
}

#[test]
fn a_restart_of_the_userspace_switch_is_repaired() {
    on_host(as_is, |host| {
        host.enable();
        let client = Client4::new(&host.guest(5), 5);
        host.switch.restart_vswitchd(Signal::SIGKILL);
        host.enable();
        client.lease();
    });
}

#[test]
fn new_ports_are_served_while_the_switchs_database_is_down() {
    on_host(as_is, |host| {
        host.enable();
        host.switch.stop(Switch::OVSDB, Signal::SIGKILL);
        add_port(&mut host.network, 6, &["10.0.0.6"]);
        assert_eq!(host.agent.enable(&host.network).unwrap(), Outcome::Reloaded);
        // The userspace datapath stops with its database, so no guest can ask.
        let lookup = "busybox nslookup -type=a host-10-0-0-6.openstacklocal 10.0.0.2";
        assert!(host.namespace().sh(lookup).contains("Address: 10.0.0.6"));
    });
}

#[test]
fn a_full_disk_leaves_the_old_service_running() {
    let small_disk = |settings: &mut Settings, node: &Node| {
        settings.metadata.force = true;
        node.sh(&format!(
            "cd {}; mkdir state; mount -t tmpfs -o size=256k,mode=755 disk state",
            node.dir().display()
        ));
    };
    on_host(small_disk, |host| {
        host.enable();
        let guest = host.guest(5);
        let filler = host.switch.dir().join("state/filler");
        let snapshot = |host: &crate::fixture::Host| {
            let files =
                host.switch.sh(&format!("cd {}; ls -A; cat host opts", host.path("").display()));
            (files, host.pid("dnsmasq"), host.pid("haproxy"))
        };
        let before = snapshot(host);
        let fill = || fs::write(&filler, vec![0; 1 << 20]).unwrap_err();
        fill();

        // One of these calls for a reload, one for a restart alone, and one for a new proxy.
        let (mut more_ports, mut other_mtu) = (host.network.clone(), host.network.clone());
        add_port(&mut more_ports, 6, &["10.0.0.6"]);
        other_mtu.mtu = 1300;
        host.settings.metadata.timeouts.client = 5;
        host.restart_agent();
        for network in [&more_ports, &other_mtu, &host.network] {
            let error = host.agent.enable(network).unwrap_err().to_string();
            assert!(error.contains("No space left"), "{error}");
            assert_eq!(snapshot(host), before);
            Client4::new(&guest, 5).lease();
        }

        host.kill("dnsmasq", before.1);
        Client4::new(&guest, 5).lease();
        fs::remove_file(filler).unwrap();
        host.network = more_ports;
        assert_eq!(host.enable(), Outcome::Reloaded);
        Client4::new(&guest, 6).lease_at_once();
    });
}

#[test]
fn an_agent_killed_at_any_moment_leaves_what_the_next_can_finish() {
    let busy_life = |agent: Agent| {
        println!("at work");
        loop {
            let mut network = network(1);
            agent.enable(&network).unwrap();
            add_port(&mut network, 6, &["10.0.0.6"]);
            agent.reload(&network).unwrap();
            add_subnet(&mut network, "10.1.0.0/24", None);
            agent.reload(&network).unwrap();
            agent.disable(&network);
        }
    };
    let with_proxy = |settings: &mut Settings, _: &Node| settings.metadata.force = true;
    on_host_with_double(with_proxy, busy_life, |host| {
        add_port(&mut host.network, 6, &["10.0.0.6"]);
        let client = Client4::new(&host.guest(6), 6);
        for round in 0..24 {
            let mut victim = double("").stdout(std::process::Stdio::piped()).spawn().unwrap();
            let mut said = BufReader::new(victim.stdout.take().unwrap()).lines();
            assert!(said.any(|line| line.unwrap().contains("at work")));
            std::thread::sleep(Duration::from_millis(round * 15));
            assert_eq!(victim.try_wait().unwrap(), None);
            victim.kill().and_then(|()| victim.wait()).unwrap();
            // What it had started runs on. No agent comes back as fast as this test does.
            let starting = "ps -eo pid=,pgid=,sid=,stat=,comm= | awk '$1 == $2 && $2 != $3 && $4 !~ /Z/ && /dnsmasq|haproxy|tables/ || $4 !~ /Z/ && /dhcp-driver/'";
            eventually("its commands to finish", || host.switch.sh(starting).is_empty());
            host.switch.wait_configured();
            host.agent.catch_up();

            if round % 2 == 0 {
                host.enable();
                client.lease();
                host.pid("dnsmasq");
                host.pid("haproxy");
            }
            if !host.agent.existing().is_empty() {
                host.agent.disable(&host.network);
            }
            host.assert_nothing_left();
        }
    });
}
