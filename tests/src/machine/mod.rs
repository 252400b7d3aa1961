//! A kernel that has Open vSwitch's module: this machine's, or else Debian's under QEMU.
//!
//! The emulated machine holds a whole test program, with all its hosts and guests, since the kernel
//! keeps a datapath for each network namespace. Controllers would be far too slow in there. They
//! stay outside, behind the [`Relay`] at the other end of the machine's only link.

use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs, io};

use crate::cloud::Relay;
use crate::datapath::Datapath;
use crate::namespace::{bash, quote};
use crate::node::Node;
use crate::paths::cache;

/// Where the emulated machine can write to the real one's temporary folder.
pub(crate) const OUTSIDE_TEMP: &str = "/run/outside";
/// Set in the emulated machine.
const INSIDE_VARIABLE: &str = "NEUTRON_LAB_EMULATED";
const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

/// QEMU reuses translated code only at the same address, so random addresses would have it
/// translate every library again for every process. The rest turns off work that only costs here.
const KERNEL_OPTIONS: &str = "console=ttyS0 loglevel=5 panic=-1 oops=panic norandmaps \
    mitigations=off init_on_alloc=0 randomize_kstack_offset=0 audit=0 apparmor=0 nowatchdog \
    tsc=reliable no_timer_check cryptomgr.notests transparent_hugepage=never";

/// Whether this process runs in the emulated machine.
pub fn is_emulated() -> bool {
    env::var_os(INSIDE_VARIABLE).is_some()
}

/// Runs a program so that its switches are on the kernel datapath, and returns its exit status.
pub fn run_on_kernel(command: &[String]) -> ExitCode {
    // Asking for the family loads the module, where there is one.
    if bash("genl ctrl get name ovs_datapath").output().expect("running bash").status.success() {
        let error = Command::new(&command[0])
            .args(&command[1..])
            .env(Datapath::VARIABLE, Datapath::Kernel.to_string())
            .exec();
        panic!("cannot run {}: {error}", command[0]);
    }
    emulate(command)
}

fn emulate(command: &[String]) -> ExitCode {
    let files = cache().join("kernel");
    assert!(files.join("complete").exists(), "no kernel to emulate: run scripts/setup-kernel");
    let node = Node::new("machine");
    node.sh(&format!(
        "ip tuntap add tap0 mode tap; ip address add {}/24 dev tap0; ip link set tap0 up",
        Relay::ADDRESS.ip()
    ));
    let _relay = Relay::start(node.netns());

    let (status, console) = (node.dir().join("status"), node.log_path("console"));
    let script = node.write("init.sh", init_script(&files, command, &status));
    let mut qemu = node.spawn(&mut qemu(&files, &script, &console));
    // QEMU would make an output that it shared with us non-blocking.
    let _ = io::copy(&mut qemu.stdout.take().expect("a piped output"), &mut io::stdout());
    let ending = qemu.wait().expect("waiting for QEMU");

    let Some(status) = fs::read_to_string(status).ok().and_then(|it| it.trim().parse::<u8>().ok())
    else {
        let console = fs::read_to_string(console).unwrap_or_default();
        panic!("the emulated machine stopped early, and QEMU ended with {ending}\n{console}");
    };
    if status != 0 {
        node.keep_logs();
    }
    status.into()
}

fn init_script(files: &Path, command: &[String], status: &Path) -> String {
    let path = |path: &Path| quote(&path.to_string_lossy());
    let is_wanted = |name: &str| {
        ["NEUTRON_LAB_", "RUST_"].iter().any(|prefix| name.starts_with(prefix))
            || ["HOME", "TMPDIR", "XDG_CACHE_HOME"].contains(&name)
    };
    let settings = env::vars()
        .filter(|(name, _)| is_wanted(name))
        .map(|(name, value)| format!("{name}={value}"))
        .chain([
            format!("{INSIDE_VARIABLE}=1"),
            format!("{}={}", Datapath::VARIABLE, Datapath::Kernel),
        ]);
    let words: Vec<_> = settings.chain(command.iter().cloned()).map(|word| quote(&word)).collect();
    format!(
        "outside={OUTSIDE_TEMP} address={ADDRESS}/24 modules={} directory={} status_file={}\n\
         set -- env {}\n{}",
        path(&files.join("root/lib/modules")),
        path(&env::current_dir().expect("a working directory")),
        path(status.strip_prefix(env::temp_dir()).expect("a node in the temporary folder")),
        words.join(" "),
        include_str!("init.sh"),
    )
}

/// The kernel's messages go to `console`, and the program's to standard output.
fn qemu(files: &Path, script: &Path, console: &Path) -> Command {
    let root = files.join("root");
    let libraries = ["usr/lib", "lib"].map(|lib| root.join(lib).join("x86_64-linux-gnu"));
    let share = |tag, path: &Path| {
        format!("local,mount_tag={tag},path={},security_model=none,multidevs=remap", path.display())
    };
    // The machine's clock runs on while it waits for a core, so its time limits would expire.
    let mut command = Command::new("/usr/bin/nice");
    command
        .args(["-n", "-5"])
        .arg(root.join("usr/bin/qemu-system-x86_64"))
        .env_clear()
        .env("LD_LIBRARY_PATH", env::join_paths(&libraries).expect("paths with no colon"))
        .env("QEMU_MODULE_DIR", libraries[0].join("qemu"))
        .args([
            "-L".into(),
            root.join("usr/share/qemu"),
            "-L".into(),
            root.join("usr/share/seabios"),
        ])
        // Keeping two emulated processors coherent costs more than the second one gives.
        .args(["-accel", "tcg", "-smp", "1", "-m", "4G"])
        .args(["-nodefaults", "-no-reboot", "-display", "none"])
        .args(["-kernel".into(), files.join("vmlinux"), "-initrd".into(), files.join("initramfs")])
        .args(["-append", &format!("{KERNEL_OPTIONS} script={}", script.display())])
        .args(["-serial", &format!("file:{}", console.display()), "-serial", "stdio"])
        .args(["-virtfs", &format!("{},readonly=on", share("root", Path::new("/")))])
        .args(["-virtfs", &share("temp", &env::temp_dir())])
        .args(["-netdev", "tap,id=link,ifname=tap0,script=no,downscript=no"])
        .args(["-device", "virtio-net-pci,netdev=link,romfile="])
        .stdin(Stdio::null())
        .stdout(Stdio::piped());
    command
}
