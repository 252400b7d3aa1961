//! What installing and removing the packages does to a machine.

use neutron_lab::Node;

use crate::machine::{install, is_active, prepare};

const PROGRAMS: [(&str, &str); 3] = [
    ("ovs-agent", "neutron-openvswitch-agent"),
    ("ovs-cleanup", "neutron-ovs-cleanup"),
    ("dhcp-agent", "neutron-dhcp-agent"),
];

#[test]
fn installing_takes_over_nothing_and_removing_leaves_nothing() {
    let node = Node::new("machine");
    prepare(&node);
    let enabled = || node.sh("ls /etc/systemd/system/*.wants");
    let before = enabled();
    install(&node);
    assert_eq!(enabled(), before);

    let files = node.sh("dpkg --listfiles neutron-agents-ovs neutron-agents-dhcp");
    assert!(!files.contains("/etc"), "{files}");
    for (program, upstream) in PROGRAMS {
        assert!(!is_active(&node, program));
        let alias = format!("/usr/lib/neutron-agents/bin/{upstream}");
        assert!(files.lines().filter(|file| file.contains(upstream)).eq([&alias]), "{files}");
        for path in [program, &alias] {
            assert!(node.sh(&format!("{path} --version")).starts_with(program));
        }

        let manual = node.sh(&format!("zcat /usr/share/man/man1/{program}.1.gz"));
        assert!(manual.contains(r"\-\-config\-file"), "{manual}");
        let completed = node.sh(&format!(
            ". /usr/share/bash-completion/completions/{program}.bash
             COMP_WORDS=({program} --config-f) COMP_CWORD=1
             $(complete -p {program} | grep -o '_[a-z_]*') {program} --config-f {program}
             echo $COMPREPLY"
        ));
        assert_eq!(completed, "--config-file");
        node.sh(&format!(
            "grep config-file /usr/share/zsh/vendor-completions/_{program}
             grep config-file /usr/share/fish/vendor_completions.d/{program}.fish"
        ));
    }

    let completed = node.sh(". /usr/share/bash-completion/completions/ovs-agent.bash
         COMP_WORDS=(ovs-agent flows --he) COMP_CWORD=2
         _ovs__agent ovs-agent --he flows
         echo $COMPREPLY");
    assert_eq!(completed, "--help");

    node.sh("systemctl enable ovs-agent ovs-cleanup dhcp-agent");
    assert_ne!(enabled(), before);
    node.sh("dpkg --purge neutron-agents-ovs neutron-agents-dhcp");
    assert_eq!(enabled(), before);
    assert!(!node.succeeds("test -e /usr/lib/neutron-agents"));
}
