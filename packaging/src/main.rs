//! Writes a program's manuals and shell completions. It is a crate of its own so that the
//! generators stay out of the daemons.

use std::io::Write;
use std::path::PathBuf;
use std::{fs, io};

use clap::{Command, CommandFactory, Parser, ValueEnum};
use clap_complete::Shell;
use neutron_agents::cli;

/// Each shell, and the folder in which Debian's build of it looks for completions.
const SHELLS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions"),
    (Shell::Fish, "fish/vendor_completions.d"),
    (Shell::Zsh, "zsh/vendor-completions"),
];

/// Writes a program's manuals and shell completions.
#[derive(Parser)]
struct Cli {
    program: Program,
    /// The folder that will become /usr/share
    share: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Program {
    OvsAgent,
    OvsCleanup,
    DhcpAgent,
}

impl Program {
    fn command(self) -> Command {
        match self {
            Self::OvsAgent => cli::OvsAgent::command(),
            Self::OvsCleanup => cli::OvsCleanup::command(),
            Self::DhcpAgent => cli::DhcpAgent::command(),
        }
    }

    /// What its manual says that its flags cannot.
    fn closing_sections(self) -> &'static str {
        match self {
            Self::OvsAgent => {
                concat!(include_str!("../man/daemons.roff"), include_str!("../man/ovs-agent.roff"))
            }
            Self::DhcpAgent => {
                concat!(include_str!("../man/daemons.roff"), include_str!("../man/dhcp-agent.roff"))
            }
            Self::OvsCleanup => ".SH SEE ALSO\n.BR ovs\\-agent (1)\n",
        }
    }
}

fn main() -> io::Result<()> {
    let Cli { program, share } = Cli::parse();
    let folder = |name: &str| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    let mut command = program.command();
    let name = command.get_name().to_owned();
    let manuals = folder("man/man1")?;
    clap_mangen::generate_to(command.clone(), &manuals)?;
    let mut manual = fs::File::options().append(true).open(manuals.join(format!("{name}.1")))?;
    manual.write_all(program.closing_sections().as_bytes())?;
    for (shell, place) in SHELLS {
        let path = clap_complete::generate_to(shell, &mut command, &name, folder(place)?)?;
        if shell == Shell::Bash {
            // The script spells a hyphen in the program's name in two ways, and so would never
            // complete a subcommand's flags.
            let (wrong, right) = (name.replace('-', "__subcmd__"), name.replace('-', "__"));
            fs::write(&path, fs::read_to_string(&path)?.replace(&wrong, &right))?;
        }
    }
    Ok(())
}
