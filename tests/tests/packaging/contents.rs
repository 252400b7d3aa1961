//! What installing and removing the packages does to a machine.

use neutron_lab::Node;

const PROGRAMS: [(&str, &str); 3] = [
    ("ovs-agent", "neutron-openvswitch-agent"),
    ("ovs-cleanup", "neutron-ovs-cleanup"),
    ("dhcp-agent", "neutron-dhcp-agent"),
];

#[test]
fn the_debian_packages_take_over_nothing_and_leave_nothing() {
    install_and_remove(
        "dpkg --install *.deb",
        "dpkg --listfiles neutron-agents-ovs neutron-agents-dhcp",
        "dpkg --purge neutron-agents-ovs neutron-agents-dhcp",
    );
}

/// Debian's `rpm` knows of no installed package, and so cannot check dependencies.
#[test]
fn the_rpms_take_over_nothing_and_leave_nothing() {
    install_and_remove(
        "rpm --dbpath /var/lib/rpm --install --nodeps *.rpm
         rpm --dbpath /var/lib/rpm --reinstall --nodeps *.rpm",
        "rpm --dbpath /var/lib/rpm --query --list neutron-agents-ovs neutron-agents-dhcp",
        "rpm --dbpath /var/lib/rpm --erase --nodeps neutron-agents-ovs neutron-agents-dhcp",
    );
}

#[test]
fn the_programs_run_on_enterprise_linux_9() {
    let node = Node::new("machine");
    let needs = node.beside_packages("rpm --query --package --requires *.rpm");
    let minor = |line: &str| line.split_once("GLIBC_2.")?.1.split(['.', ')']).next()?.parse().ok();
    let newest: Option<u32> = needs.lines().filter_map(minor).max();
    assert!(newest.is_some_and(|it| it <= 34), "{needs}");
    let libraries = ["libc.so", "libm.so", "libgcc_s.so", "ld-linux"];
    let mut linked = needs.lines().filter(|line| line.contains(".so"));
    assert!(linked.all(|line| libraries.iter().any(|it| line.starts_with(it))), "{needs}");
}

/// Unpacking a `lib` folder over an image would replace its link of that name.
#[test]
fn the_archive_holds_only_roots_files_under_usr() {
    let listing = Node::new("machine").beside_packages("tar --list --verbose --file *.tar.gz");
    assert!(
        listing.lines().all(|it| it.contains(" root/root ") && it.contains(" usr/")),
        "{listing}"
    );
    assert!(
        PROGRAMS
            .iter()
            .all(|(ours, theirs)| listing.contains(&format!("{theirs} -> ../../../bin/{ours}")))
    );
}

fn install_and_remove(install: &str, list: &str, remove: &str) {
    let node = Node::new("machine");
    node.overlay_files();
    let enabled = || node.sh("ls /etc/systemd/system/*.wants");
    let before = enabled();
    node.beside_packages(install);
    assert_eq!(enabled(), before);
    assert_eq!(node.sh("stat --format %U:%G /var/lib/neutron"), "neutron:neutron");

    let files = node.sh(list);
    assert!(!files.contains("/etc"), "{files}");
    for (program, upstream) in PROGRAMS {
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

    for daemon in ["ovs-agent", "dhcp-agent"] {
        node.sh(&format!(
            "promtool check rules /usr/share/neutron-agents/{daemon}.rules.yml
             test -s /usr/share/neutron-agents/{daemon}.dashboard.json
             zgrep -q '^.SH EXAMPLES' /usr/share/man/man1/{daemon}.1.gz
             zgrep -q output /usr/share/man/man1/{daemon}-bundle.1.gz"
        ));
    }

    let completed = node.sh(". /usr/share/bash-completion/completions/ovs-agent.bash
         COMP_WORDS=(ovs-agent flows --he) COMP_CWORD=2
         _ovs__agent ovs-agent --he flows
         echo $COMPREPLY");
    assert_eq!(completed, "--help");

    node.sh("systemctl enable ovs-agent ovs-cleanup dhcp-agent");
    assert_ne!(enabled(), before);
    node.sh(remove);
    assert_eq!(enabled(), before);
    assert!(!node.succeeds("test -e /usr/lib/neutron-agents -o -e /usr/share/neutron-agents"));
}
