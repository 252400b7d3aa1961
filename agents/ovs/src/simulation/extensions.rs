//! Other crates' extensions, sound and faulty.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agent_pipeline::tables::int;
use agent_rpc::PluginClient;
use ovs_lib::flow::{Flow, MeterId, OfPort};

use super::Simulation;
use crate::extension::*;
use crate::features::BUILT_IN;

/// What an extension wants for the port with this number.
type Script = fn(u8, OfPort) -> Result<Plan, Failure>;

#[derive(Debug)]
struct Scripted(&'static str, Script);

impl Extension for Scripted {
    fn name(&self) -> &'static str {
        self.0
    }

    fn plan(&self, port: &WiredPort<'_>) -> Result<Plan, Failure> {
        self.1(port.mac.octets()[5], port.ofport)
    }
}

fn plan(flows: &[&str], meters: &[(u32, u32)]) -> Result<Plan, Failure> {
    let mut plan = Plan::of(flows.iter().map(|flow| flow.parse().unwrap()));
    plan.meters
        .extend(meters.iter().map(|&(id, rate)| Meter::new(MeterId(id), MeterUnit::Packets, rate)));
    Ok(plan)
}

fn sound(n: u8, port: OfPort) -> Result<Plan, Failure> {
    plan(&[&format!("priority=500,in_port={port},actions=meter:{n}")], &[(n.into(), 10)])
}

/// Runs the extensions for ports 1 and 2.
fn serve(scripts: &[Script]) -> Simulation {
    let named = ["a", "b"].into_iter().zip(scripts);
    let names: Vec<_> = named.clone().map(|(name, _)| name).collect();
    let extensions = named.map(|(name, &script)| Arc::new(Scripted(name, script)) as _).collect();
    let mut sim =
        Simulation::with_extensions(&format!("extensions = {}", names.join(",")), extensions);
    sim.switch().refuses = |flow| flow.to_string().contains("reg9");
    sim.boot(&[1]);
    sim.boot(&[2]);
    sim
}

fn result(scripts: &[Script]) -> (Vec<Flow>, BTreeMap<MeterId, Meter>) {
    let sim = serve(scripts);
    let meters = sim.switch().meters.clone();
    (sim.integration_flows(), meters)
}

#[test]
fn a_faulty_extension_harms_no_other() {
    let alone = result(&[sound]);
    assert_eq!(alone.0.len(), result(&[]).0.len() + 2);
    let faults: [Script; 7] = [
        |_, _| Err("no".into()),
        |_, _| panic!("a bug"),
        |_, _| plan(&["table=200,priority=1,actions=drop"], &[]),
        |_, _| plan(&["priority=65534,actions=NORMAL"], &[]),
        |_, _| plan(&["priority=9,actions=meter:1"], &[]),
        // The switch refuses this one, which has the key of the sound extension's flow.
        |_, port| plan(&[&format!("priority=500,in_port={port},actions=set_field:1->reg9")], &[]),
        // The second flow is the agent's, with other actions.
        |_, _| plan(&["priority=9,actions=drop", "priority=0,actions=drop"], &[]),
    ];
    for fault in faults {
        assert_eq!(result(&[fault, sound]), alone);
        assert_eq!(result(&[sound, fault]), alone);
    }
}

#[test]
fn a_failure_costs_only_its_own_port() {
    let (_, meters) = result(&[|n, port| if n == 1 { panic!("a bug") } else { sound(n, port) }]);
    assert_eq!(Vec::from_iter(meters.into_keys()), [MeterId(2)]);
}

#[test]
fn the_first_extension_has_a_meter_that_two_want_but_only_while_it_wants_it() {
    // For port 1 this is there before its rival, and for port 2 after it.
    let greedy: Script = |_, _| plan(&["priority=9,actions=meter:2"], &[(2, 99)]);
    assert_eq!(result(&[sound, greedy]), result(&[sound]));
    let mut sim = serve(&[sound, greedy]);
    sim.switch().delete_port("tap2");
    sim.settle();
    assert_eq!(sim.switch().meters[&MeterId(2)].bands[0].rate, 99);
}

#[test]
fn a_flow_that_the_agent_also_wants_costs_an_extension_nothing() {
    let same: Script =
        |_, _| plan(&["priority=9,actions=drop", "priority=0,actions=goto_table:58"], &[]);
    assert_eq!(result(&[same]).0.len(), result(&[]).0.len() + 1);
}

#[test]
fn a_host_that_turns_no_extension_on_has_none_of_their_flows_meters_or_tasks() {
    for firewall in ["noop", "openvswitch", "iptables_hybrid"] {
        let mut sim = Simulation::new(&format!("[securitygroup]\nfirewall_driver = {firewall}"));
        sim.boot(&[1, 2]);
        sim.settle_for(super::A_WHILE);
        for flow in sim.integration_flows() {
            let (table, text) = (flow.key.table, flow.to_string());
            let is_hook = [int::LOCAL_IP, int::PACKET_RATE, int::BANDWIDTH].contains(&table);
            assert!(int::OWNED.contains(&table) && !(is_hook && flow.key.priority > 0), "{text}");
            // Only the samples of drops go to the agent.
            assert!(table == int::DROP_HOOK || !text.contains("controller"), "{text}");
        }
        let of_drops = 0x200_0000..0x202_0000;
        assert!(sim.switch().meters.keys().all(|MeterId(id)| of_drops.contains(id)));
        let is_built_in = |name| BUILT_IN.iter().any(|it| it.0 == name);
        assert!(sim.host().feature_names().all(is_built_in));
        assert_eq!(sim.runtime.metrics().num_alive_tasks(), 0);
    }
}

/// A call that only the simulated server knows.
#[derive(Debug)]
pub(super) struct Greeting;

impl Rpc for Greeting {
    type Output = u8;

    const KIND: &str = "greeting";

    fn purpose(&self) -> String {
        "be greeted".into()
    }

    async fn call(&self, _: &PluginClient) -> Result<u8, agent_rpc::Error> {
        unreachable!("the simulated server answers without a client")
    }
}

/// Answers each packet with the server's greeting, and then takes no more for a second.
#[derive(Debug)]
struct Greeter {
    greeting: Input<Option<u8>>,
    fetch: Fetch,
    rests_until: Input<Instant>,
}

#[derive(Debug)]
struct Greets;

impl Extension for Greets {
    fn name(&self) -> &'static str {
        "greeter"
    }

    fn start(&self, view: &View) -> Option<Box<dyn Feature>> {
        let (greeting, rests_until) =
            (view.input("greeting", None), view.input("rest", view.now()));
        Some(Box::new(Greeter { greeting, fetch: Fetch::default(), rests_until }))
    }
}

impl Feature for Greeter {
    fn plan_host(&self, view: &View) -> Result<Plan, Failure> {
        let is_awake = self.greeting.get().is_some() && view.has_passed(*self.rests_until.get());
        let mut flow: Flow = "priority=9,rarp,actions=drop".parse()?;
        flow.actions.push(to_agent("greeter", b"!").into());
        Ok(Plan::of(is_awake.then_some(flow)))
    }

    fn calls(&mut self, view: &View) -> Vec<Call> {
        Vec::from_iter(self.fetch.start(view.now()).then(|| Call::new(Greeting)))
    }

    fn answer(&mut self, view: &View, reply: Reply) {
        let Ok((Greeting, Some(greeting))) = reply.of() else {
            return self.fetch.failed(view.now());
        };
        self.greeting.set(Some(greeting));
        self.fetch.succeeded();
    }

    fn next_call(&self, now: Instant) -> Option<Instant> {
        self.fetch.retry_at(now)
    }

    fn receive(&mut self, view: &View, packet: &PacketIn) -> Vec<PacketOut> {
        self.rests_until.set(view.now() + Duration::from_secs(1));
        let frame = self.greeting.get().iter().chain(&packet.userdata).copied().collect();
        vec![PacketOut::to(packet.in_port, frame)]
    }
}

#[test]
fn an_extension_can_have_state_calls_timers_and_packets() {
    let mut sim = Simulation::with_extensions("extensions = greeter", vec![Arc::new(Greets)]);
    let listens = |sim: &Simulation| {
        let flows = sim.integration_flows().into_iter().map(|it| it.to_string());
        { flows }.any(|it| it.contains("rarp") && it.contains("controller"))
    };
    sim.step();
    let requests = std::mem::take(&mut sim.cloud().transit.requests);
    requests.into_iter().for_each(|request| sim.cloud().serve(request, true));
    sim.settle_for(Duration::from_millis(100));
    assert!(sim.host().is_synced() && !listens(&sim));
    sim.settle();
    assert!(listens(&sim));

    for userdata in [&b"other\0?"[..], b"greeter", b"greeter\0!"] {
        let mut packet = PacketIn::new(OfPort::new(7), []);
        packet.userdata = userdata.into();
        sim.switch().send_to_agent(packet);
    }
    sim.step();
    assert_eq!(sim.switch().sent, [PacketOut::to(OfPort::new(7), vec![42, b'!'])]);
    assert!(!listens(&sim));
    sim.run(Duration::from_secs(1));
    assert!(listens(&sim));
}
