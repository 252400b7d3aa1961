//! Serves a network with one guest until standard input gives a line or ends.

use std::error::Error;
use std::{env, io};

use dhcp_driver::neutron_types::{NetworkId, PortId, SubnetId};
use dhcp_driver::ovsdb::Client;
use dhcp_driver::{DhcpDriver, Dnsmasq, FixedIp, Network, Port, Server, Settings, Subnet};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let Ok([database, bridge, state_path]) =
        <[String; 3]>::try_from(Vec::from_iter(env::args().skip(1)))
    else {
        return Err("usage: serve OVSDB_ENDPOINT BRIDGE STATE_DIRECTORY".into());
    };
    let mut settings = Settings::new("example", state_path);
    settings.integration_bridge = bridge;
    let driver = Dnsmasq::new(settings, Client::new(database.parse()?))?;

    let subnet = Subnet::new(SubnetId::from_u128(1), "192.0.2.0/24".parse()?);
    let mut server = Port::new(PortId::from_u128(2), "02:00:00:00:00:02".parse()?);
    server.device_owner = "network:dhcp".into();
    server.fixed_ips.push(FixedIp::new(subnet.id, "192.0.2.2".parse()?));
    let mut guest = Port::new(PortId::from_u128(3), "02:00:00:00:00:03".parse()?);
    guest.fixed_ips.push(FixedIp::new(subnet.id, "192.0.2.3".parse()?));

    let mut network = Network::new(NetworkId::from_u128(4));
    network.servers.push(Server::new(server.id, None));
    network.subnets.push(subnet);
    network.ports.push(server);
    println!("enable: {:?}", driver.enable(&network).await?);

    network.ports.push(guest);
    println!("with a guest: {:?}", driver.reload_allocations(&network).await?);

    println!("Serving in the namespace qdhcp-{}. Press Enter to remove it.", network.id);
    tokio::task::spawn_blocking(|| io::stdin().read_line(&mut String::new())).await??;
    driver.disable(network.id).await?;
    Ok(())
}
