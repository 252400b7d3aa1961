//! An OVS agent with one more extension, which keeps instances from sending mail directly.
//!
//! Run it as `ovs-agent` is run, with `extensions = no_smtp` under `[agent]`.

use std::process::ExitCode;
use std::sync::Arc;

use agent_runtime::{Config, ConfigError, Options, Program};
use clap::Parser;
use neutron_ovs_agent::Settings;
use neutron_ovs_agent::extension::flow::{Field, Flow, Match, TableId, eth_type, ip_proto};
use neutron_ovs_agent::extension::{Extension, Failure, Plan, WiredPort};

agent_runtime::options! {
    struct NoSmtp {
        no_smtp {
            /// The TCP port to block.
            port: u16 = 25,
        }
    }
}

impl Extension for NoSmtp {
    fn name(&self) -> &'static str {
        "no_smtp"
    }

    fn plan(&self, port: &WiredPort<'_>) -> Result<Plan, Failure> {
        let mut plan = Plan::default();
        if port.record.is_compute() {
            plan.flows.extend([eth_type::IPV4, eth_type::IPV6].map(|family| {
                let tcp =
                    Match::new().in_port(port.ofport).eth_type(family).ip_proto(ip_proto::TCP);
                Flow::new(TableId(0), 1000, tcp.with(Field::TCP_DST, self.port), [])
            }));
        }
        Ok(plan)
    }
}

const PROGRAM: Program =
    neutron_ovs_agent::PROGRAM.with_options(&[neutron_ovs_agent::OPTIONS, NoSmtp::DECLARED]);

fn settings(config: &Config) -> Result<Settings, ConfigError> {
    Settings::read_with(config, vec![Arc::new(config.read::<NoSmtp>()?)])
}

/// Neutron's OVS agent, with the `no_smtp` extension.
#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    args: agent_runtime::Args,

    #[command(flatten)]
    tools: neutron_ovs_agent::Tools,
}

fn main() -> ExitCode {
    let Cli { args, tools } = Cli::parse();
    tools.run(&PROGRAM, &args, settings)
}
