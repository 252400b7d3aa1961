//! An OVS agent with extensions that go wrong, for the `features` tests.

use std::process::ExitCode;
use std::sync::Arc;

use agent_runtime::{Args, Config, ConfigError};
use clap::Parser;
use neutron_ovs_agent::extension::flow::{Flow, Match, MeterId, TableId};
use neutron_ovs_agent::extension::{Extension, Failure, Meter, MeterUnit, Plan, WiredPort};
use neutron_ovs_agent::{PROGRAM, Settings};

const OWN_TABLE: TableId = TableId(200);

#[derive(Debug)]
struct Fault(&'static str);

impl Extension for Fault {
    fn name(&self) -> &'static str {
        self.0
    }

    fn tables(&self) -> &[TableId] {
        &[OWN_TABLE]
    }

    fn plan(&self, port: &WiredPort<'_>) -> Result<Plan, Failure> {
        let drop_all = |table| Flow::new(table, 1000, Match::new().in_port(port.ofport), []);
        let meter = |id| Meter::new(MeterId(id), MeterUnit::Packets, 10);
        let mut plan = Plan::default();
        plan.flows.push(drop_all(TableId(0)));
        match self.0 {
            "failure" => return Err("it always fails".into()),
            "panic" => panic!("it always panics"),
            "full_table" => {
                plan.flows.push(drop_all(OWN_TABLE));
                plan.meters.push(meter(300_000));
            }
            // Meters are numbered from one.
            _ => plan.meters.push(meter(0)),
        }
        Ok(plan)
    }
}

fn settings(config: &Config) -> Result<Settings, ConfigError> {
    let faults = ["failure", "panic", "full_table", "bad_meter"];
    Settings::read_with(config, faults.map(|name| Arc::new(Fault(name)) as _).into())
}

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    args: Args,
}

fn main() -> ExitCode {
    agent_runtime::run(&PROGRAM, &Cli::parse().args, settings, neutron_ovs_agent::run)
}
