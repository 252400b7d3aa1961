//! A daemon that takes upstream's flags and files, logs a greeting, and stops after `linger`
//! seconds or on SIGTERM.

use std::convert::Infallible;
use std::process::ExitCode;
use std::time::Duration;

use agent_runtime::{Config, Daemon, Options, Program};
use clap::Parser;

agent_runtime::options! {
    struct Settings {
        DEFAULT {
            /// Whom to greet.
            greet: String = "$host",
            /// How long to stay.
            linger: Duration = 1,
        }
    }
}

const PROGRAM: Program = Program::new("neutron-hello-agent", &[Settings::DECLARED]);

/// Greets the host.
#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    args: agent_runtime::Args,
}

async fn serve(settings: Settings, daemon: Daemon) -> Result<(), Infallible> {
    tracing::info!(target: "neutron_hello", "hello, {}", settings.greet);
    daemon.ready();
    daemon.shutdown().run_until_cancelled(tokio::time::sleep(settings.linger)).await;
    Ok(())
}

fn main() -> ExitCode {
    agent_runtime::run(&PROGRAM, &Cli::parse().args, Config::read, serve)
}
