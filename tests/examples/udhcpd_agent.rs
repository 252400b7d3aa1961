//! The DHCP agent with a driver from outside its crates: BusyBox's `udhcpd`, chosen by
//! `dhcp_driver = udhcpd`. It leases addresses in a network's first subnet, and nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::{fs, io};

use clap::Parser;
use dhcp_driver::neutron_types::{NetworkId, SegmentationId};
use dhcp_driver::{DeviceManager, DhcpDriver, Error, Network, Outcome, async_trait};
use neutron_dhcp_agent::{Driver, Tools};
use tokio::process::{Child, Command};
use tokio::sync::Mutex;

const UDHCPD: Driver = Driver::new("udhcpd", |settings, switch| {
    let folder = settings.dhcp_confs.join("udhcpd");
    let devices = DeviceManager::new(settings, switch);
    Ok(Arc::new(Udhcpd { folder, devices, servers: Mutex::default() }))
});

struct Udhcpd {
    /// Holds one configuration file for each network.
    folder: PathBuf,
    devices: DeviceManager,
    servers: Mutex<BTreeMap<NetworkId, Child>>,
}

fn failed(cause: io::Error) -> Error {
    Error::Other(cause.into())
}

fn configuration(network: &Network, device: &str) -> String {
    let subnet = &network.subnets[0];
    let mut text = format!("interface {device}\nlease_file /dev/null\npidfile /dev/null\n");
    text += &format!("start {0}\nend {0}\n", subnet.cidr.network());
    text += &format!("option subnet {}\noption domain udhcpd.test\n", subnet.cidr.netmask());
    for port in &network.ports {
        for ip in port.fixed_ips.iter().filter(|ip| ip.subnet_id == subnet.id) {
            text += &format!("static_lease {} {}\n", port.mac_address, ip.ip_address);
        }
    }
    text
}

#[async_trait]
impl DhcpDriver for Udhcpd {
    async fn enable(&self, network: &Network) -> Result<Outcome, Error> {
        let mut servers = self.servers.lock().await;
        let (namespace, devices) = self.devices.setup(network).await?;
        let file = self.folder.join(network.id.to_string());
        fs::create_dir_all(&self.folder).map_err(failed)?;
        fs::write(&file, configuration(network, &devices[0])).map_err(failed)?;

        let mut outcome = Outcome::Started;
        if let Some(mut old) = servers.remove(&network.id) {
            old.kill().await.map_err(failed)?;
            outcome = Outcome::Restarted;
        }
        let mut command = Command::new("busybox");
        command.args(["udhcpd", "-f"]).arg(file).kill_on_drop(true);
        servers.insert(network.id, namespace.enter(move || command.spawn().map_err(failed)).await?);
        Ok(outcome)
    }

    async fn reload_allocations(&self, network: &Network) -> Result<Outcome, Error> {
        self.enable(network).await
    }

    async fn restart(&self, network: &Network) -> Result<Outcome, Error> {
        self.enable(network).await
    }

    async fn disable(&self, network: NetworkId) -> Result<Vec<SegmentationId>, Error> {
        self.servers.lock().await.remove(&network);
        self.devices.destroy(network).await?;
        match fs::remove_file(self.folder.join(network.to_string())) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(failed(cause)),
            _ => Ok(Vec::new()),
        }
    }

    async fn existing_networks(&self) -> Result<BTreeSet<NetworkId>, Error> {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        Ok(files.filter_map(|file| file.file_name().to_str()?.parse().ok()).collect())
    }
}

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    args: agent_runtime::Args,
    #[command(flatten)]
    tools: Tools,
}

fn main() -> ExitCode {
    let Cli { args, tools } = Cli::parse();
    tools.run_with_drivers(&args, &[UDHCPD])
}
