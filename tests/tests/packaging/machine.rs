//! A node that can have packages installed on it, and leave the real machine as it was.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use neutron_lab::{Agent, Cloud, Host, Ini, Node, binary, quote};

/// The folder of the two packages, made once from the programs under test.
static PACKAGES: LazyLock<PathBuf> = LazyLock::new(|| {
    let output = Path::new(env!("CARGO_TARGET_TMPDIR")).join("packages");
    let _ = fs::remove_dir_all(&output);
    let built = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/package"))
        .arg("--prebuilt")
        .arg(binary("write-manuals").parent().unwrap())
        .arg("--output")
        .arg(&output)
        .output()
        .unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    output
});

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
rm -rf /var/lib/man-db/auto-update /etc/neutron /var/lib/neutron /usr/bin/systemctl
install "$dir/systemctl" /usr/bin
mkdir -p /run/systemd/system /etc/systemd/system/multi-user.target.wants /etc/neutron/plugins/ml2
"#;

/// Gives the node a file system of its own, and a `systemctl`.
pub(crate) fn prepare(node: &Node) {
    node.write("systemctl", include_str!("systemctl"));
    node.sh(&format!("dir={}{OVERLAY}", node.dir().display()));
}

/// Runs a script in the folder that holds the packages.
#[track_caller]
pub(crate) fn beside_packages(node: &Node, script: &str) {
    node.sh(&format!("cd {}\n{script}", quote(&PACKAGES.to_string_lossy())));
}

#[track_caller]
pub(crate) fn install(node: &Node) {
    beside_packages(node, "dpkg --install *.deb");
}

/// A host with its configuration where the units look, and no package yet.
pub(crate) fn configured_host(cloud: &Cloud, options: &Ini) -> Host {
    let host = cloud.host();
    prepare(&host);
    let options = Ini::new().set("DEFAULT", "state_path", "/var/lib/neutron").with(options);
    host.configure(Agent::Ovs, &options);
    host.configure(Agent::Dhcp, &options);
    host.sh(&format!(
        "cp {} /etc/neutron/neutron.conf
         cd {}
         cp ovs-agent.ini /etc/neutron/plugins/ml2/openvswitch_agent.ini
         cp dhcp-agent.ini /etc/neutron/dhcp_agent.ini",
        cloud.controller().common_config().display(),
        host.dir().display()
    ));
    host
}

/// Overrides one setting of a unit, with a drop-in.
pub(crate) fn override_unit(node: &Node, unit: &str, setting: &str) {
    let folder = format!("/etc/systemd/system/{unit}.service.d");
    node.sh(&format!("mkdir -p {folder}; echo {} >> {folder}/test.conf", quote(setting)));
}

/// One setting of an installed unit.
pub(crate) fn unit_setting(node: &Node, unit: &str, key: &str) -> String {
    node.sh(&format!("sed -n s/^{key}=//p /lib/systemd/system/{unit}.service"))
}

pub(crate) fn is_active(node: &Node, unit: &str) -> bool {
    node.succeeds(&format!("systemctl is-active {unit}"))
}

/// All that the unit has printed.
pub(crate) fn log(node: &Node, unit: &str) -> String {
    fs::read_to_string(node.dir().join(format!("{unit}.log"))).unwrap_or_default()
}

/// The ids of the node's dnsmasq and haproxy processes.
pub(crate) fn children(node: &Node) -> String {
    node.sh("pgrep -x 'dnsmasq|haproxy' || true")
}
