//! Says whether the DHCP agent would accept the configuration files named as arguments.

use std::process::ExitCode;

use agent_runtime::{Args, Config};
use neutron_dhcp_agent::{PROGRAM, Settings};

fn main() -> ExitCode {
    let args = std::env::args_os().skip(1).fold(Args::default(), Args::config_file);
    let checked = Config::load(&PROGRAM, &args)
        .and_then(|config| Settings::read(&config).map(|_| config.warnings()));
    match checked {
        Ok(warnings) => {
            warnings.iter().for_each(|warning| println!("warning: {warning}"));
            println!("the configuration is usable");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
