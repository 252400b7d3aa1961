//! Nodes that can have packages installed on them, and leave the real machine as it was.

use std::path::PathBuf;

use crate::cloud::{Agent, Cloud, Host};
use crate::ini::Ini;
use crate::namespace::quote;
use crate::node::Node;
use crate::paths::binary;

const GUIDE: &str = include_str!("../../docs/migration.md");

/// Logs go to the node's folder, where a failed test keeps them.
const OVERLAY: &str = r#"
for tree in etc usr var; do
    mkdir -p /run/overlay/$tree/{upper,work}
    mount -t overlay overlay /$tree \
        -o lowerdir=/$tree,upperdir=/run/overlay/$tree/upper,workdir=/run/overlay/$tree/work
done
test -L /lib
for file in hosts resolv.conf; do rm -f /etc/$file; cp /run/lab/$file /etc; done
mount --bind "$dir" /var/log
rm -rf /var/lib/man-db/auto-update /etc/neutron /var/lib/neutron
mkdir -p /etc/systemd/system/multi-user.target.wants /etc/neutron/plugins/ml2
"#;

/// The folder that `scripts/test` has `scripts/package` fill, from the programs under test.
pub fn packages() -> PathBuf {
    binary("packages")
}

/// The `sh` blocks of one section of `docs/migration.md`. There must be exactly `N`.
#[track_caller]
pub fn guide_commands<const N: usize>(heading: &str) -> [&'static str; N] {
    let section = GUIDE.split("\n## ").find(|it| it.starts_with(heading)).expect("the heading");
    let blocks = section.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    Vec::from_iter(blocks).try_into().expect("a block that no test runs")
}

impl Node {
    /// Gives the node an `/etc`, `/usr` and `/var` of its own.
    pub fn overlay_files(&self) {
        self.sh(&format!("dir={}{OVERLAY}", self.dir().display()));
    }

    /// Runs a script in the folder that holds the packages.
    #[track_caller]
    pub fn beside_packages(&self, script: &str) -> String {
        self.sh(&format!("cd {}\n{script}", quote(&packages().to_string_lossy())))
    }

    /// Installs the Debian packages.
    #[track_caller]
    pub fn install_packages(&self) {
        self.beside_packages("dpkg --install *.deb");
    }
}

impl Cloud {
    /// A host with files of its own, its configuration in `/etc/neutron`, and no package yet.
    pub fn configured_host(&self, options: &Ini) -> Host {
        let host = self.host();
        host.overlay_files();
        let options = Ini::new().set("DEFAULT", "state_path", "/var/lib/neutron").with(options);
        host.configure(Agent::Ovs, &options);
        host.configure(Agent::Dhcp, &options);
        host.sh(&format!(
            "cp {} /etc/neutron/neutron.conf
             cd {}
             cp ovs-agent.ini /etc/neutron/plugins/ml2/openvswitch_agent.ini
             cp dhcp-agent.ini /etc/neutron/dhcp_agent.ini",
            self.controller().common_config().display(),
            host.dir().display()
        ));
        host
    }
}
