//! systemd as a node's first process, and a stand-in for its end of `sd_notify`.

use std::os::unix::net::UnixDatagram;
use std::path::Path;

use crate::node::Node;
use crate::wait::{PATIENCE, eventually};

/// Leaves systemd nothing to start by itself, such as what would clean `/tmp`, and no host name to set.
const EMPTY_SYSTEM: &str = r"
rm -f /etc/hostname
cd /usr/lib/systemd
rm -rf system/*.wants system-generators /etc/systemd/system/*
mkdir /etc/systemd/system/{service.d,multi-user.target.wants}
printf '[Service]\nStandardOutput=append:/var/log/%%N.log\n' > /etc/systemd/system/service.d/log.conf
";

/// systemd gets a control group of its own to manage, and is told to end when the node's owner does.
const BOOT: &str = "mount -t cgroup2 cgroup /sys/fs/cgroup; \
    group=$(mktemp -d /sys/fs/cgroup/neutron-lab-XXXXXX); echo 0 > $group/cgroup.procs; \
    umount /sys/fs/cgroup; { cat; kill -s RTMIN+14 1; } <&0 & \
    exec unshare --cgroup env container=lab /lib/systemd/systemd --unit=multi-user.target </dev/null";

impl Node {
    /// Makes systemd the first process of a node that has [files of its own](Node::overlay_files).
    /// It needs control groups, which only the kernel lab is sure to have.
    pub fn boot_systemd(&self) {
        assert!(self.path("/run/overlay").exists(), "this would edit the machine's own units");
        self.sh(EMPTY_SYSTEM);
        self.tell_init(BOOT);
        eventually("systemd to boot", || {
            self.succeeds("test -d /run/systemd/system; systemctl is-active multi-user.target")
        });
    }
}

/// A socket for a daemon's `NOTIFY_SOCKET`.
pub struct NotifySocket(UnixDatagram);

impl NotifySocket {
    /// Listens at `path`.
    pub fn bind(path: &Path) -> Self {
        let socket = UnixDatagram::bind(path).expect("binding a socket");
        socket.set_read_timeout(Some(PATIENCE)).expect("setting a timeout");
        Self(socket)
    }

    /// Waits for a notification such as `READY=1`, passing over any others.
    #[track_caller]
    pub fn hear(&self, expected: &str) {
        eventually(expected, || {
            let mut buffer = [0; 256];
            let length = self.0.recv(&mut buffer);
            length.is_ok_and(|length| buffer[..length].starts_with(expected.as_bytes()))
        });
    }
}
