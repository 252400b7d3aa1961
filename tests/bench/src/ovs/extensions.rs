//! The extensions that handle guests' packets in the agent: `dhcp`, `dns_forwarder` and `log`.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::path::PathBuf;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use neutron_lab::wire::Wire;
use neutron_lab::{Agent, Host, Ini, Network, Switch, Vm, id};
use serde_json::json;

use super::Args;
use super::crowd::{self, Crowd};
use super::latency::{self, Sample};
use crate::client::{Question, Station, unanswered_in_turn};
use crate::figure::{Figure, Target, Unit, median};
use crate::report::{Report, Sheet, progress};
use crate::subject::{SETTLED, Subject};
use crate::timing::{timed, when};
use crate::usage;

/// The forwarder takes a query whatever MAC address it is sent to.
const NAME_SERVER: Station<'_> = ("02:00:00:00:00:99", Ipv4Addr::new(169, 254, 0, 53));
/// On the loopback device of the lab's host.
const RESOLVER: &str = "127.0.0.1:5353";
/// The address that the resolver gives every name.
const RESOLVED: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
/// How many questions each guest asks in one sample. It is below each port's burst limit.
const QUESTIONS: usize = 5;
/// How many drops are logged.
const DROPS: usize = 1000;
const GOAL: Target = Target::Ratio(20.0);

pub(crate) fn run(args: &Args, report: &mut Report) {
    let title = format!("Extensions, {} ports", args.size);
    for (side, agent) in args.comparison.sides.agents(Agent::Ovs, Agent::UpstreamOvs) {
        report.measure(&title, side, |sheet| measure(agent, args, sheet));
    }
}

/// Upstream's agent runs only the extensions that are timed. Ours runs all, for its memory.
fn options(agent: Agent, host: &Host) -> Ini {
    let extensions = match agent {
        Agent::Ovs => "log,dhcp,dns_forwarder,metadata_path,local_ip,fdb,qos",
        _ => "log,dhcp,dns_forwarder",
    };
    Ini::new()
        .set("securitygroup", "firewall_driver", "openvswitch")
        .set("agent", "extensions", extensions)
        .set("dns_forwarder", "upstream_dns_server_ports", RESOLVER)
        .set("dns_forwarder", "client_dns_server_ports", format!("{}:53", NAME_SERVER.1))
        .set("FDB", "shared_physical_device_mappings", format!("{}:phys1", host.cloud().physnet(1)))
        .set("network_log", "local_output_log_base", packet_log(host).display())
        // Upstream applies these to all that the bridge sends it, DHCP and DNS included.
        .set("network_log", "rate_limit", 10_000)
        .set("network_log", "burst_limit", 10_000)
}

fn measure(agent: Agent, args: &Args, sheet: &mut Sheet<'_>) {
    let server = Ini::new().set("DEFAULT", "enable_traditional_dhcp", false);
    let subject = Subject::boot_with(agent, &server, |host| options(agent, host));
    let (host, cloud, samples) = (&subject.host, subject.cloud(), args.comparison.samples);
    start_resolver(host);
    let network = cloud.network("vxlan", &crowd::cidr(0));
    let peer = host.boot_vm(&network, json!({}));

    progress(format_args!("  creating and plugging {} ports", args.size));
    let crowd = Crowd::create(host, &network, &peer, args.size.into());
    for subnet in cloud.get("subnets").as_array().expect("subnets") {
        cloud.update("subnet", id(subnet), json!({"enable_dhcp": true}));
    }
    subject.settle(SETTLED);
    crowd.plug(host);
    crowd.wait_active(cloud);
    subject.settle(SETTLED);

    progress("  asking for leases and names");
    let guests = Vec::from_iter(crowd.guests().map(|(_, vm)| (vm.wire(), station(vm))));
    answers("DHCP", &subject, &guests, samples, sheet, Question::discover);
    answers("DNS", &subject, &guests, samples, sheet, |guest| {
        // No cache has it.
        let name = format!("n{}.example.test.", fastrand::u64(..));
        Question::resolve(guest, NAME_SERVER, &name, RESOLVED)
    });

    progress("  plugging one more");
    sheet.record(plug_to_lease(host, &network, samples).target(GOAL));
    subject.settle(SETTLED);

    progress("  logging drops");
    sheet.record(logging(&subject, &crowd).target(GOAL));
    let memory = Figure::new("Memory", Unit::Mebibytes, subject.memory());
    sheet.record(memory.target(Target::AtMost(25.0)));
}

fn packet_log(host: &Host) -> PathBuf {
    host.dir().join("packets.log")
}

fn station(vm: &Vm) -> Station<'_> {
    let IpAddr::V4(ip) = vm.ip() else { panic!("a guest with no IPv4 address") };
    (vm.mac(), ip)
}

/// Times the answers to every guest's questions, scaled to 1,000. The floor is the switch's CPU.
fn answers(
    protocol: &str,
    subject: &Subject,
    guests: &[(Wire, Station<'_>)],
    samples: u16,
    sheet: &mut Sheet<'_>,
    question: impl Fn(Station<'_>) -> Question,
) {
    let count = QUESTIONS * guests.len();
    let scaled = |time: Duration| time * 1000 / count as u32;
    let switch_cpu = || usage::cpu(&subject.host, Switch::VSWITCHD);
    let (mut times, mut switch, mut agent, mut lost) = (vec![], vec![], vec![], 0);
    for _ in 0..samples {
        let turns = guests.iter().cycle().take(count);
        let questions = Vec::from_iter(turns.map(|(wire, guest)| (wire, question(*guest))));
        let before = (switch_cpu(), subject.cpu());
        times.push(scaled(timed(|| lost += unanswered_in_turn(&questions, guests.len()))));
        switch.push(scaled(switch_cpu() - before.0));
        agent.push(scaled(subject.cpu() - before.1));
        // Each port's meter fills again.
        sleep(Duration::from_millis(500));
    }
    let time = Figure::times(format!("1,000 {protocol} answers"), &times);
    sheet.record(time.floor(median(&switch)).target(GOAL));
    sheet.record(Figure::times(format!("Agent CPU for 1,000 {protocol} answers"), &agent));
    sheet.record(Figure::violations(format!("{protocol} questions unanswered"), lost));
}

/// From `ovs-vsctl add-port` to the DHCPACK of a guest that keeps asking.
fn plug_to_lease(host: &Host, network: &Network, samples: u16) -> Figure {
    /// The pause between a guest's attempts, which keeps within its port's limit.
    const INTERVAL: Duration = Duration::from_millis(20);
    latency::sample("Plug to lease", samples, |pause| {
        let vm = host.vm(network, json!({}));
        let wire = vm.wire();
        sleep(pause);
        let start = Instant::now();
        let floor = timed(|| vm.plug());
        for question in [Question::discover, Question::request].map(|ask| ask(station(&vm))) {
            when("a DHCP answer", Duration::ZERO, || {
                question.send(&wire);
                question.is_answered(&wire, INTERVAL)
            });
        }
        let time = start.elapsed();
        latency::wait_active(host, &vm);
        Sample { floor, time }
    })
}

/// Logs the drops of every port, and sends datagrams that one of them drops.
fn logging(subject: &Subject, crowd: &Crowd) -> Figure {
    const BURST: usize = 20;
    let (cloud, file) = (subject.cloud(), packet_log(&subject.host));
    let log = json!({
        "resource_type": "security_group", "event": "DROP", "project_id": cloud.project_id(),
    });
    cloud.request("POST", "log/logs", Some(json!({"log": log})));
    let (tenant, guest) = crowd.first();
    let socket = tenant.outsider.netns().enter(|| UdpSocket::bind("0.0.0.0:0")).expect("a socket");
    let send = |port: u16| socket.send_to(b"denied", (guest.ip(), port)).expect("a datagram");
    let lines = |port: u16| {
        fs::read_to_string(&file).unwrap_or_default().matches(&format!("dst_port={port},")).count()
    };
    when("a first line", Duration::from_millis(200), || send(7001) > 0 && lines(7001) > 0);
    subject.settle(SETTLED);

    let before = subject.cpu();
    for sent in 1..=DROPS {
        send(7002);
        if sent.is_multiple_of(BURST) {
            when("the drops to be logged", Duration::from_millis(2), || lines(7002) >= sent);
        }
    }
    Figure::time("Agent CPU for 1,000 logged drops", subject.cpu() - before)
}

/// Answers every query for an address with [`RESOLVED`], until the program ends.
fn start_resolver(host: &Host) {
    const HEADER: usize = 12;
    let socket = host.netns().enter(|| UdpSocket::bind(RESOLVER)).expect("the resolver's socket");
    thread::spawn(move || {
        let mut query = [0; 1500];
        while let Ok((_, peer)) = socket.recv_from(&mut query) {
            let name = query[HEADER..].iter().position(|&byte| byte == 0).expect("a name") + 1;
            let header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
            let question = &query[HEADER..][..name + 4];
            let record = [0xc0, HEADER as u8, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4];
            let answer = [&header, question, &record, &RESOLVED.octets()].concat();
            socket.send_to(&answer, peer).expect("sending an answer");
        }
    });
}
