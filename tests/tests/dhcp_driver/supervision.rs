//! Daemons that die, hang, or leave something behind.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use dhcp_driver::{DhcpDriver, Outcome, Settings};
use futures_util::future::try_join_all;
use neutron_lab::dhcp::Client4;
use neutron_lab::{Node, eventually, throughout};

use crate::client::{connect, resolve_over};
use crate::fixture::{Host, add_port, add_subnet, as_is, on_host, option, with_kill_scripts};

fn with_proxy(settings: &mut Settings, _: &Node) {
    settings.metadata.force = true;
}

fn unsupervised(settings: &mut Settings, _: &Node) {
    settings.respawn = false;
}

#[track_caller]
fn wait_respawns(host: &Host, count: u64) {
    eventually("a successor", || host.agent.driver.respawns() == count);
}

#[test]
fn dead_daemons_come_back_unasked_and_leave_no_zombies() {
    on_host(with_proxy, |host| {
        // As when the agent is the first process of a container.
        nix::sys::prctl::set_child_subreaper(true).unwrap();
        host.enable();
        for (program, deaths) in ["dnsmasq", "haproxy", "dnsmasq"].into_iter().zip(1..) {
            let old = host.pid(program);
            host.kill(program, old);
            wait_respawns(host, deaths);
            assert_ne!(host.pid(program), old);
            eventually("the zombie to be reaped", || !Path::new(&format!("/proc/{old}")).exists());
        }
        Client4::new(&host.guest(5), 5).lease();
        assert_eq!(host.enable(), Outcome::Unchanged);

        host.agent.disable(&host.network);
        throughout(Duration::from_millis(300), "no return", || host.pids("dnsmasq").is_empty());
    });
}

#[test]
fn a_dnsmasq_is_brought_back_before_its_network_is_known() {
    on_host(as_is, |host| {
        host.enable();
        let restart = |host: &mut Host| {
            host.restart_agent();
            let served = host.agent.runtime.block_on(host.agent.driver.supervise_existing());
            assert_eq!(served.unwrap(), [host.network.id].into());
        };
        restart(host);
        host.kill("dnsmasq", host.pid("dnsmasq"));
        wait_respawns(host, 1);
        let pid = host.pid("dnsmasq");
        assert_eq!(Client4::new(&host.guest(5), 5).lease().address, "10.0.0.5");
        assert_eq!((host.enable(), host.pid("dnsmasq")), (Outcome::Unchanged, pid));

        // That watch ends with the first call, or it would bring back what the call stops.
        restart(host);
        add_subnet(&mut host.network, "10.1.0.0/24", None);
        assert_eq!((host.enable(), host.enable()), (Outcome::Restarted, Outcome::Unchanged));
        assert_eq!(host.agent.driver.respawns(), 0);
        restart(host);
        host.agent.disable(&host.network);
        host.assert_nothing_left();
    });
}

#[test]
fn a_daemon_that_cannot_start_is_tried_less_and_less_often() {
    let adjust = |settings: &mut Settings, node: &Node| {
        settings.dnsmasq.config_file = Some(node.write("extra.conf", ""));
    };
    on_host(adjust, |host| {
        host.enable();
        let tries = host.switch.write("tries", "");
        let count = || fs::read_to_string(&tries).unwrap().lines().count();
        let script = format!("conf-script=\"echo >> {}; exit 1\"\n", tries.display());
        host.switch.write("extra.conf", script);
        let start = Instant::now();
        host.kill("dnsmasq", host.pid("dnsmasq"));
        // The pauses are 0, 0.1, 0.2 and 0.4 s, less up to a quarter for jitter.
        eventually("four tries", || count() >= 4);
        assert!(start.elapsed() >= Duration::from_millis(525));

        host.switch.write("extra.conf", "");
        wait_respawns(host, 1);
    });
}

#[test]
fn a_reload_ends_with_the_port_served_even_if_dnsmasq_crashes_or_hangs() {
    on_host(unsupervised, |host| {
        host.network.ports[1].extra_dhcp_opts = vec![option("bootfile-name", "boot.ipxe")];
        host.enable();
        let guest = host.guest(5);
        for number in 10..15 {
            // After this, SIGHUP crashes dnsmasq 2.90.
            Client4::new(&guest, 5).lease();
            let (pid, address) = (host.pid("dnsmasq"), format!("10.0.0.{number}"));
            add_port(&mut host.network, number, &[&address]);
            let outcome = host.reload();
            assert_eq!(Client4::new(&guest, number).lease_at_once().address, address);
            assert_eq!(outcome == Outcome::Restarted, host.pid("dnsmasq") != pid);
        }

        host.switch.sh(&format!("kill -STOP {}", host.pid("dnsmasq")));
        add_port(&mut host.network, 6, &["10.0.0.6"]);
        assert_eq!(host.reload(), Outcome::Restarted);
        Client4::new(&guest, 6).lease_at_once();
    });
}

/// LP 1998621.
#[test]
fn an_idle_dns_connection_does_not_keep_the_next_dnsmasq_off_its_port() {
    on_host(as_is, |host| {
        host.enable();
        let guest = host.guest(5);
        guest.add_address("10.0.0.5/24");
        let query = || {
            let mut stream = connect(&guest, "10.0.0.2:53")?;
            resolve_over(&mut stream, "host-10-0-0-5").map(|_| stream)
        };
        let _idle = eventually("an answer", query);
        add_subnet(&mut host.network, "10.1.0.0/24", None);
        assert_eq!(host.reload(), Outcome::Restarted);
        let _idle = query().expect("an answer after the restart");

        // A dnsmasq that is killed has no chance to end its children.
        let old = eventually("one child", || Some(host.pids("dnsmasq")).filter(|it| it.len() == 2));
        host.kill("dnsmasq", host.read("pid").trim().parse().unwrap());
        eventually("an answer after the crash", query);
        assert!(host.pids("dnsmasq").iter().all(|pid| !old.contains(pid)));
    });
}

#[test]
fn a_reused_pid_is_never_signalled() {
    on_host(unsupervised, |host| {
        for forget in [false, true] {
            host.enable();
            let pid = host.pid("dnsmasq");
            host.kill("dnsmasq", pid);
            eventually("the pid to be free", || !Path::new(&format!("/proc/{pid}")).exists());
            assert!(host.pids("dnsmasq").is_empty());

            // Neutron's agent would take this for its dnsmasq. Every signal in use would end it.
            let last_pid = "/proc/sys/kernel/ns_last_pid";
            fs::write(last_pid, (pid - 1).to_string()).unwrap();
            let mut command = std::process::Command::new("tail");
            command.arg("-qF").arg(host.path("pid"));
            let quiet = std::process::Stdio::null;
            let mut bystander = command.stdout(quiet()).stderr(quiet()).spawn().unwrap();
            assert_eq!(bystander.id(), pid);

            if forget {
                host.restart_agent();
            }
            add_port(&mut host.network, 6 + u8::from(forget), &[]);
            assert_eq!(host.reload(), Outcome::Started);
            fs::write(host.path("pid"), format!("{pid}\n")).unwrap();
            host.agent.disable(&host.network);
            host.assert_nothing_left();
            assert_eq!(bystander.try_wait().unwrap(), None);
            bystander.kill().and_then(|()| bystander.wait()).unwrap();
        }
    });
}

#[test]
fn kill_scripts_send_every_signal() {
    let adjust = |settings: &mut Settings, node: &Node| {
        with_proxy(settings, node);
        with_kill_scripts(settings, node);
    };
    on_host(adjust, |host| {
        let log = host.switch.write("signals", "");
        let install = |body: &str| {
            for program in ["dnsmasq", "haproxy"] {
                host.kill_script(
                    program,
                    &format!("echo {program} $* >> {}\n{body}", log.display()),
                );
            }
        };
        host.enable();
        let (dnsmasq, haproxy) = (host.pid("dnsmasq"), host.pid("haproxy"));
        let client = Client4::new(&host.guest(6), 6);
        let mut network = host.network.clone();
        add_port(&mut network, 6, &["10.0.0.6"]);

        install("echo no such container >&2; exit 1");
        let error = host.agent.reload(&network).unwrap_err().to_string();
        assert!(error.contains("no such container"), "{error}");
        assert_eq!(client.try_offer(), None);

        // The files are right by now, but a new agent still knows that they are unread.
        install("kill -$1 $2");
        host.restart_agent();
        assert_eq!(host.agent.enable(&network).unwrap(), Outcome::Reloaded);
        client.lease();
        host.agent.disable(&network);
        assert_eq!(
            fs::read_to_string(log).unwrap(),
            format!(
                "dnsmasq HUP {dnsmasq}\ndnsmasq HUP {dnsmasq}\nhaproxy 15 {haproxy}\ndnsmasq 15 {dnsmasq}\n"
            )
        );
    });
}

#[test]
fn calls_and_respawns_for_one_network_take_turns() {
    on_host(as_is, |host| {
        host.enable();
        let (driver, network) = (&host.agent.driver, &host.network);
        for _ in 0..10 {
            host.switch.sh(&format!("kill -KILL {}", host.pid("dnsmasq")));
            let calls = [
                driver.reload_allocations(network),
                driver.restart(network),
                driver.enable(network),
            ];
            host.agent.runtime.block_on(try_join_all(calls)).unwrap();
        }
        let pid = host.pid("dnsmasq");
        throughout(Duration::from_millis(300), "one dnsmasq", || host.pids("dnsmasq") == [pid]);
        assert_eq!(host.read("pid"), format!("{pid}\n"));
    });
}
