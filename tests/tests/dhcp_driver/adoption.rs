//! Taking over what runs already.

use std::fs;
use std::time::Instant;

use dhcp_driver::{DhcpDriver, Outcome, Settings};
use futures_util::future::try_join_all;
use neutron_lab::dhcp::Client4;
use neutron_lab::{Node, eventually, quote};

use crate::fixture::{
    Host, add_port, as_is, double, network, on_host, on_host_with_double, remove_port,
};

/// Starts dnsmasq as Neutron's agent would, with the arguments of the one that it replaces.
fn replace_dnsmasq_by_hand(host: &mut Host, more: &str) -> u32 {
    host.restart_agent();
    let pid = host.pid("dnsmasq");
    let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap();
    let line = Vec::from_iter(line.split_terminator('\0').map(quote)).join(" ");
    host.kill("dnsmasq", pid);
    host.switch.sh(&format!("ip netns exec {} {line} {more}", host.namespace_name()));
    host.pid("dnsmasq")
}

#[test]
fn a_dnsmasq_that_is_right_is_kept_whoever_started_it() {
    on_host(as_is, |host| {
        add_port(&mut host.network, 6, &["10.0.0.6"]);
        host.enable();
        let guest = host.guest(5);
        host.switch.sh(&format!("sort -r -o {0} {0}", host.path("host").display()));
        let pid = replace_dnsmasq_by_hand(host, "''");
        Client4::new(&guest, 5).lease();
        let (leases, ofport) = (host.read("leases"), host.switch.ofport(&host.tap()));

        assert_eq!(host.agent.existing(), [host.network.id]);
        assert_eq!(host.agent.enable(&host.network).unwrap(), Outcome::Unchanged);
        assert_eq!((host.read("leases"), host.switch.ofport(&host.tap())), (leases, ofport));
        remove_port(&mut host.network, 6);
        assert_eq!(host.reload(), Outcome::Reloaded);
        Client4::new(&guest, 5).lease_at_once();
        assert_eq!(host.pid("dnsmasq"), pid);

        // It is supervised like any other.
        host.kill("dnsmasq", pid);
        Client4::new(&guest, 5).lease();

        replace_dnsmasq_by_hand(host, "--dhcp-authoritative");
        assert_eq!(host.enable(), Outcome::Restarted);
        host.pid("dnsmasq");
    });
}

#[test]
fn only_anothers_dnsmasq_is_told_of_files_that_it_may_not_have_read() {
    on_host(as_is, |host| {
        host.enable();
        let guest = host.guest(5);
        add_port(&mut host.network, 6, &["10.0.0.6"]);
        host.reload();
        host.restart_agent();
        assert_eq!(host.enable(), Outcome::Unchanged);

        // Neutron's agent writes a new port's lines, and is stopped before it sends SIGHUP.
        let tables = ["host", "addn_hosts"].map(|name| (host.path(name), host.read(name)));
        remove_port(&mut host.network, 6);
        host.reload();
        let pid = replace_dnsmasq_by_hand(host, "");
        let client = Client4::new(&guest, 6);
        assert_eq!(client.try_offer(), None);
        tables.iter().for_each(|(path, text)| fs::write(path, text).unwrap());
        add_port(&mut host.network, 6, &["10.0.0.6"]);

        assert_eq!((host.enable(), host.enable()), (Outcome::Reloaded, Outcome::Unchanged));
        assert_eq!((client.lease().address.as_str(), host.pid("dnsmasq")), ("10.0.0.6", pid));
    });
}

#[test]
fn only_a_changed_configuration_file_restarts_dnsmasq() {
    let ntp = |last: u8| format!("dhcp-option=42,10.0.0.{last}\n");
    let adjust = |settings: &mut Settings, node: &Node| {
        settings.dnsmasq.config_file = Some(node.write("extra.conf", ntp(1)));
    };
    on_host(adjust, |host| {
        host.enable();
        let client = Client4::new(&host.guest(5), 5);
        host.switch.write("extra.conf", ntp(1));
        host.restart_agent();
        assert_eq!(host.enable(), Outcome::Unchanged);
        host.switch.write("extra.conf", ntp(2));
        assert_eq!(host.enable(), Outcome::Restarted);
        assert_eq!(client.lease().options[&42], [10, 0, 0, 2]);

        let included = host.switch.write("included.conf", ntp(2));
        host.switch.write("extra.conf", format!("conf-file={}\n", included.display()));
        assert_eq!(host.enable(), Outcome::Restarted);
        host.switch.write("included.conf", ntp(4));
        assert_eq!(host.enable(), Outcome::Restarted);
        assert_eq!(client.lease().options[&42], [10, 0, 0, 4]);

        // Of somebody else's dnsmasq only the start time is known.
        replace_dnsmasq_by_hand(host, "");
        assert_eq!(host.enable(), Outcome::Unchanged);
        eventually("the change to be noticed", || {
            host.switch.write("extra.conf", ntp(3));
            host.enable() == Outcome::Restarted
        });
        assert_eq!(client.lease().options[&42], [10, 0, 0, 3]);

        // A file that dnsmasq rejects takes nothing down, and holds no port up.
        let pid = host.pid("dnsmasq");
        host.switch.write("extra.conf", "nonsense\n");
        add_port(&mut host.network, 5, &["10.0.0.55"]);
        let error = host.agent.enable(&host.network).unwrap_err().to_string();
        assert!(error.contains("bad option at line 1"), "{error}");
        assert_eq!((client.lease().address.as_str(), host.pid("dnsmasq")), ("10.0.0.55", pid));
    });
}

#[test]
fn an_unprivileged_agent_serves_and_its_daemons_outlive_it() {
    const AS_NOBODY: &str = "setpriv --reuid nobody --regid nogroup --clear-groups";
    const CAPABILITIES: &str =
        "+net_admin,+net_raw,+net_bind_service,+sys_admin,+sys_ptrace,+kill,+dac_override";
    let part = |agent: crate::fixture::Agent| {
        let mut network = network(1);
        agent.enable(&network).unwrap();
        add_port(&mut network, 5, &["10.0.0.55"]);
        assert_eq!(agent.reload(&network).unwrap(), Outcome::Reloaded);
    };
    let adjust = |settings: &mut Settings, _: &Node| {
        settings.metadata.force = true;
        settings.metadata.user = Some("nobody".into());
        settings.metadata.group = Some("nogroup".into());
    };
    on_host_with_double(adjust, part, |host| {
        let prefix = format!("{AS_NOBODY} --inh-caps {CAPABILITIES} --ambient-caps {CAPABILITIES}");
        let run = || assert!(double(&prefix).status().unwrap().success());
        run();
        let pids = [host.pid("dnsmasq"), host.pid("haproxy")];
        // Neither keeps more than NET_BIND_SERVICE, NET_ADMIN and NET_RAW, nor sees our variables.
        for pid in pids {
            let permitted =
                host.switch.sh(&format!("awk '/CapPrm/ {{print $2}}' /proc/{pid}/status"));
            assert_eq!(u64::from_str_radix(&permitted, 16).unwrap() & !0x3400, 0, "{permitted}");
            assert!(!host.switch.succeeds(&format!("grep -q NEUTRON_LAB /proc/{pid}/environ")));
        }
        run();
        assert_eq!([host.pid("dnsmasq"), host.pid("haproxy")], pids);
        host.switch.vsctl(&format!("clear Port {} tag vlan_mode trunks", host.tap()));
        assert_eq!(Client4::new(&host.guest(5), 5).lease().address, "10.0.0.55");

        // It also takes over from root.
        host.agent.disable(&host.network);
        host.enable();
        host.restart_agent();
        let pids = [host.pid("dnsmasq"), host.pid("haproxy")];
        run();
        assert_eq!([host.pid("dnsmasq"), host.pid("haproxy")], pids);
    });
}

#[test]
fn fifty_networks_start_together_and_cost_a_descriptor_each() {
    on_host(as_is, |host| {
        let networks = Vec::from_iter((1..=50).map(network));
        let enable_all = |host: &Host, expected: Outcome| {
            let start = Instant::now();
            let passes = networks.iter().map(|network| host.agent.driver.enable(network));
            assert_eq!(host.agent.runtime.block_on(try_join_all(passes)).unwrap(), [expected; 50]);
            println!("50 networks {expected:?} in {:?}", start.elapsed());
        };
        let count = |what: &str| fs::read_dir(format!("/proc/self/{what}")).unwrap().count();
        let (descriptors, threads) = (count("fd"), count("task"));

        enable_all(host, Outcome::Started);
        let pids =
            eventually("50 servers", || Some(host.pids("dnsmasq")).filter(|it| it.len() == 50));
        host.restart_agent();
        enable_all(host, Outcome::Unchanged);
        assert_eq!(host.pids("dnsmasq"), pids);

        // As when a container takes the daemons with it.
        host.restart_agent();
        host.switch.sh(&format!(
            "kill -KILL {}",
            pids.iter().map(|pid| format!("{pid} ")).collect::<String>()
        ));
        eventually("all to end", || host.pids("dnsmasq").is_empty());
        enable_all(host, Outcome::Started);
        eventually("helper threads to end", || count("task") <= threads);
        eventually("few descriptors", || count("fd") <= descriptors + 55);

        let passes = networks.iter().map(|network| host.agent.driver.disable(network.id));
        host.agent.runtime.block_on(try_join_all(passes)).unwrap();
        host.assert_nothing_left();
        eventually("descriptors to be closed", || count("fd") <= descriptors + 5);
    });
}
